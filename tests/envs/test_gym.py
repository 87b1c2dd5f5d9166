"""A user's environment: its name, arguments, actions and masks, and what it gives and raises."""

import functools
import itertools
import sys
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from ray import cloudpickle

from distributed_rl import games
from distributed_rl.envs import gym_vector
from distributed_rl.envs.actions import Actions
from distributed_rl.envs.gym import GymGame
from distributed_rl.envs.probe import probe
from distributed_rl.envs.spec import describe, open_vector_env
from distributed_rl.errors import BadDataError, InputError
from tests import own_envs
from tests.own_envs import Counter, Gives, Scaled

OWN = "tests.own_envs:"


def opened(config):
    game = GymGame(config.games[0], config.env, seed=0)
    game.reset()
    return game


def third_step(configure, **given):
    game = opened(configure(games=functools.partial(Gives, **given)))
    return [game.step(0) for _ in range(3)][-1], game


def test_arguments_and_wrappers_apply_in_order(configure):
    wrappers = [{Scaled: {"factor": 10}}, {f"{OWN}Scaled": {"factor": 1, "offset": 3}}, Scaled]
    kwargs = {"paying": 0, "max_episode_steps": 2, "config": {"lanes": [1, 2]}}
    game = opened(configure(games=Counter, env={"kwargs": kwargs, "wrappers": wrappers}))
    assert [game.step(action)[1:] for action in (0, 1)] == [(26, False, False), (6, False, True)]
    assert game.env.unwrapped.others == {"config": {"lanes": [1, 2]}}


@pytest.mark.parametrize(
    ("game", "env", "message"),
    [
        ("CartPole-v1", {"kwargs.colour": 1}, "cannot make CartPole-v1 with .*'colour'"),
        ("CartPole-v1", {"wrappers": "nowhere:Wrap"}, "wrap CartPole-v1 in nowhere:Wrap: Module"),
        ("CartPole-v1", {"wrappers": "builtins:str"}, "gives a str, not an environment"),
        ("CartPole-v1", {"wrappers": "Wrap"}, "is not module:Class"),
        ("CartPole-v1", {"wrappers": [{"a:B": 3}]}, "is not module:Class or"),
        ("CartPole-v1", {"kwargs.device": object()}, "stored as JSON"),
        ("CartPole-v1", {"kwargs.table": {1: 2}}, "must be text"),
        ("pong", {"kwargs.mode": 1}, "not for Atari games"),
        ("__main__:Mine-v0", {}, "Move the environment to a module"),
        ([lambda: Counter(), lambda: Counter()], {}, "two of the games have one name"),
        (functools.partial(own_envs.Spaces, actions=spaces.MultiBinary(11)), {}, "limit is 1,024"),
    ],
)
def test_a_mistake_is_named_in_one_line(configure, game, env, message):
    with pytest.raises(InputError, match=message) as error:
        config = configure(games=game, env=env)
        describe(config.games, config.env)
    assert "\n" not in str(error.value)


def test_what_only_this_process_knows_reaches_others_by_value(configure, monkeypatch):
    class InNotebook(Counter):
        pass

    monkeypatch.setattr(sys.modules["__main__"], "InNotebook", InNotebook, raising=False)
    gymnasium.register("InScript-v0", "__main__:InNotebook")
    given = [Counter, InNotebook, lambda: Counter(length=2), "__main__:InScript-v0"]
    config = configure(games=given)
    assert config.games == [f"{OWN}Counter", "InNotebook", "lambda", "InScript-v0"]

    sent = cloudpickle.dumps(games.registrations(config.games))
    monkeypatch.delattr(sys.modules["__main__"], "InNotebook")
    for name in config.games[1:]:
        del gymnasium.registry[name]
    for name, entry in cloudpickle.loads(sent).items():
        monkeypatch.setitem(gymnasium.registry, name, entry)
    made = [GymGame(name, config.env, seed=0).env.unwrapped for name in config.games]
    assert [env.length for env in made] == [5, 5, 2, 5]


@pytest.mark.parametrize(
    ("space", "ranges"),
    [
        (spaces.MultiDiscrete([2, 3], start=[5, -1]), [(5, 6), (-1, 0, 1)]),
        (spaces.MultiDiscrete([[2, 1], [3, 2]]), [(0, 1), (0,), (0, 1, 2), (0, 1)]),
        (spaces.MultiBinary(3), [(0, 1)] * 3),
    ],
)
def test_several_choices_are_their_product_and_so_are_their_masks(space, ranges):
    actions, rng = Actions(space), np.random.default_rng(0)
    combinations = list(itertools.product(*ranges))
    assert [tuple(actions[i].ravel()) for i in range(len(actions))] == combinations
    assert all(choice in space for choice in actions.choices)
    for _ in range(5):
        masks = [rng.integers(2, size=len(each), dtype=np.int8) for each in ranges]
        allowed = [np.compress(mask, each) for mask, each in zip(masks, ranges, strict=True)]
        expected = [each in set(itertools.product(*allowed)) for each in combinations]
        for form in tuple(masks), np.concatenate(masks), expected:
            assert actions.legal(form).tolist() == expected


@pytest.mark.parametrize("reward", [np.array([2.5]), np.float32(2.5), [[2.5]], np.array(2.5)])
def test_a_reward_may_be_an_array_of_one_number(configure, reward):
    assert third_step(configure, reward=reward)[0][1] == 2.5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"reward": np.nan}, "a reward of nan"),
        ({"reward": -1e300}, r"a reward of -1e\+300"),
        ({"reward": None}, "not one number: None"),
        ({"reward": np.ones(2)}, "not one number: array"),
        ({"observation": [np.inf]}, "a bad observation: entry 0 is inf"),
        ({"info": {"action_mask": [0, 0]}}, "no legal action in info.*the episode goes on"),
        ({"info": {"action_mask": [1, 1, 1]}}, "mask of 3 entries, not 2"),
        ({"info": {"action_mask": [0, -np.inf]}}, "not all 0 and 1"),
    ],
)
def test_bad_data_names_the_game_the_step_and_the_value(configure, given, message):
    with pytest.raises(BadDataError, match=f"at step 3 of an episode, Gives gave .*{message}"):
        third_step(configure, **given)


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_an_ending_may_have_no_legal_action_and_then_nothing_is_bootstrapped(configure, end):
    (_, _, terminated, _), game = third_step(configure, info={"action_mask": [0, 0]}, **{end: True})
    assert terminated and game.legal.all()


def test_the_numbers_of_the_last_info_are_kept(configure):
    info = {"ok": np.True_, "r": {"lane": np.array([0.5])}, 7: 1, "nan": np.nan, "xs": np.ones(2)}
    _, game = third_step(configure, terminated=True, info=info | {"text": "1", "none": None})
    assert game.info == {"ok": 1, "r/lane": 0.5, "7": 1}


def test_environments_that_overlap_are_all_in_their_step_at_once(configure, monkeypatch):
    monkeypatch.setattr(own_envs.Meets, "barrier", threading.Barrier(6))
    config = configure(games=own_envs.Meets)
    spec = describe(config.games, config.env)
    batch = open_vector_env(config.games[0], config.env, spec, np.arange(6), overlap=True)
    for count in range(5):
        tick = batch.recv()
        assert tick.frame.ravel().tolist() == [count] * 6 and not tick.error.any()
        batch.send(np.zeros(6, int))
    assert batch.recv().terminated.all()


def test_a_wait_is_measured_as_one(configure):
    config = configure({"env.kwargs.seconds": 0.02, "env.kwargs.length": 999}, games=own_envs.Waits)
    cost = probe(config.games, config.env, describe(config.games, config.env)).cost
    assert cost.waits and cost.longest_seconds >= cost.seconds >= 0.02 > cost.cpu_seconds


@pytest.mark.parametrize("refusals", [3, 99])
def test_a_simulator_that_is_away_is_tried_again_but_not_for_ever(configure, monkeypatch, refusals):
    monkeypatch.setattr(gym_vector, "FIRST_PAUSE_SECONDS", 0)
    config, attempts = configure(games=Counter), itertools.count()

    def connect(seed):
        if next(attempts) < refusals:
            raise ConnectionRefusedError("not yet")
        return GymGame(config.games[0], config.env, seed)

    env = gym_vector.Restarting(connect, seed=0)
    if refusals < gym_vector.MAX_FAILURES:
        assert env.advance(0)[0] == [0] and env.error == "ConnectionRefusedError: not yet"
        assert env.advance(0)[0] == [1] and env.error is None
    else:
        with pytest.raises(ConnectionRefusedError):
            env.advance(0)
        assert next(attempts) == gym_vector.MAX_FAILURES


def test_an_id_goes_before_a_class_of_its_name_and_classes_differ_by_module(configure, monkeypatch):
    entry = gymnasium.envs.registration.EnvSpec("Meets", Counter, kwargs={"length": 9})
    monkeypatch.setitem(gymnasium.registry, "Meets", entry)
    assert opened(configure(games=f"{OWN}Meets")).env.unwrapped.length == 9
    assert games.is_held_out("easy:Env", ["hard:Env"])
    assert not games.is_held_out("easy:Env-v0", ["hard:Env-v0"])
