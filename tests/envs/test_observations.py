"""What the network is given, against the environment's own observations."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box

from distributed_rl.agent.network import QNetwork
from distributed_rl.agent.user_trunk import inputs_of
from distributed_rl.envs.observations import Encoder
from distributed_rl.envs.probe import probe
from distributed_rl.envs.spec import Spec, describe, open_game
from distributed_rl.errors import InputError
from distributed_rl.replay.shard import bytes_per_step
from distributed_rl.training import description
from tests.own_envs import Robot, Spaces

INF = np.inf


def first(value):
    return np.moveaxis(value, -1, -3)


def same(value):
    return value


CASES = {
    "uint8 image": (Box(0, 255, (40, 50, 3), np.uint8), "image", lambda v: first(v) / 255),
    "float image": (Box(0, 1, (40, 50, 3)), "image", first),
    "channels first": (Box(-1, 1, (3, 40, 50)), "image", lambda v: (v + 1) / 2),
    "grey": (Box(0, 255, (40, 50)), "image", lambda v: v[None] / 255),
    "binary image": (Box(0, 1, (40, 40), np.uint8), "image", lambda v: v[None]),
    "stacked": (Box(0, 1, (2, 40, 40, 3)), "image", lambda v: first(v).reshape(6, 40, 40)),
    "depth": (Box(0, INF, (40, 50, 1)), "grid", first),
    "minigrid": (Box(0, 255, (7, 7, 3), np.uint8), "grid", first),
    "planes first": (Box(0, 1, (12, 8, 8), bool), "grid", same),
    "planes last": (Box(0, 1, (8, 8, 12), np.uint8), "grid", first),
    "board": (Box(-1, 1, (6, 7), np.int64), "grid", lambda v: v[None]),
    "table": (Box(-INF, INF, (5, 5)), "vector", same),
    "vector": (Box(-1, 1, (3,), np.float64), "vector", same),
    "scalar": (Box(-1, 1, ()), "vector", lambda v: v[None]),
    "memory": (Box(0, 255, (9,), np.uint8), "vector", lambda v: v / 255),
    "discrete": (spaces.Discrete(3, start=-1), "vector", lambda v: np.eye(3)[v + 1]),
    "several": (
        spaces.MultiDiscrete([2, 3]),
        "vector",
        lambda v: np.eye(5)[np.add(v, (0, 2))].sum(0),
    ),
    "bits": (spaces.MultiBinary(5), "vector", same),
}


def game_of(space):
    return functools.partial(Spaces, space)


def seen(config, steps=0):
    """The spec, the environment's last observations, and what a user's trunk gets of them."""
    spec = describe(config.games, config.env)
    game = open_game(config.games[0], config.env, spec, seed=0)
    frames = [game.reset(), *(game.step(0)[0] for _ in range(steps))]
    observation = torch.from_numpy(np.array([frames]))
    q = QNetwork(config, spec)(observation, torch.ones(1, spec.actions, dtype=bool))
    assert q.isfinite().all()
    return spec, game.env.unwrapped.shown, inputs_of(observation, spec)


@pytest.mark.parametrize("name", CASES)
def test_a_lone_part_reaches_the_network_whole_and_as_its_kind(configure, name):
    space, kind, expected = CASES[name]
    config = configure({"env.frame_stack": 1, "network.hidden": 8}, games=game_of(space))
    spec, [shown], inputs = seen(config)
    assert Encoder(space).readers[0].part.kind == kind and spec.pixels == (kind == "image")
    tolerance = 0.51 / 255 if kind == "image" else 1e-6
    np.testing.assert_allclose(inputs[0], expected(shown), atol=tolerance)


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_parts_arrives_by_name_and_stacked(configure, seed):
    rng = np.random.default_rng(seed)
    a, b, c = (CASES[name] for name in rng.choice(list(CASES), 3, replace=False))
    space = spaces.Dict(a=a[0], text=spaces.Text(5), pair=spaces.Tuple([b[0], c[0]]))
    config = configure({"env.frame_stack": 2, "network.hidden": 8}, games=game_of(space))
    _, shown, inputs = seen(config, steps=1)
    expected = {
        "a": [a[2](each["a"]) for each in shown],
        "pair.0": [b[2](each["pair"][0]) for each in shown],
        "pair.1": [c[2](each["pair"][1]) for each in shown],
    }
    assert inputs.keys() == expected.keys()
    for name, frames in expected.items():
        np.testing.assert_allclose(inputs[name][0], np.concatenate(frames), atol=0.51 / 255)


@pytest.mark.parametrize("name", CASES)
def test_a_network_that_was_trained_on_a_flat_vector_goes_on_seeing_it(configure, name):
    space = spaces.Dict(a=CASES[name][0], text=spaces.Text(3), action_mask=spaces.MultiBinary(2))
    old = Spec((spaces.flatdim(space),), 1, 2, atari=False)
    config = configure({"env.frame_stack": 8}, games=game_of(space))
    assert describe(config.games, config.env, like=old) == old
    space.seed(0)
    frame = Encoder(space, in_parts=False)(observation := space.sample())
    assert np.array_equal(frame, spaces.flatten(space, observation).astype(np.float32))


def test_a_float_image_takes_a_byte_a_pixel(configure):
    config = configure(games=game_of(Box(0, 1, (84, 84, 3))))
    spec = describe(config.games, config.env)
    assert bytes_per_step(config, spec, spec.frame_bytes) < 1.1 * 84 * 84 * 3


@pytest.mark.parametrize(
    ("shape", "settings", "stack"),
    [
        ((40, 40), {}, 4),
        (
            (40, 40),
            {"wrappers": {"gymnasium.wrappers:FrameStackObservation": {"stack_size": 3}}},
            1,
        ),
        ((4, 40, 40), {}, 1),
        ((4, 40, 40), {"frame_stack": 2}, 2),
        ((4,), {}, 1),
        ((4,), {"frame_stack": 4}, 4),
    ],
)
def test_only_a_single_image_is_stacked_unasked(configure, shape, settings, stack):
    config = configure(games=game_of(Box(0, 255, shape, np.uint8)), env=settings)
    assert describe(config.games, config.env).stack == stack


def test_start_up_names_each_part_its_encoder_and_what_is_left_out(configure):
    config = configure(games=Robot)
    spec = describe(config.games, config.env)
    assert description.of_input(config, spec, probe(config.games, config.env, spec).game) == (
        "The network sees camera: image 3×36×36 ([0, 1] in 256 levels) → the CNN; "
        "map: grid 2×5×5 → 3×3 convolutions; sensor: vector 2 (one-hot) → an MLP. "
        "Nothing is stacked. Left out: order (Text). "
        "It has 8 actions (2 × 2 × 2), with no mask so far."
    )


def test_a_space_of_the_user_s_own_kind_is_left_out():
    encoder = Encoder(spaces.Dict(mission=gymnasium.Space(), direction=spaces.Discrete(4)))
    assert encoder.left_out == {"mission": "Space"}
    assert encoder({"mission": "go", "direction": 2}).view(np.float32).tolist() == [0, 0, 1, 0]
    with pytest.raises(InputError, match="no numbers of a fixed shape"):
        Encoder(spaces.Dict(mission=spaces.Text(3)))


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (Box(-1, 1, (2,)), [0, np.nan], "entry 1 is nan"),
        (spaces.Dict(a=Box(-1, 1, (2,))), {"a": [-INF, 0]}, r"\['a'\]: entry 0 is -inf"),
        (spaces.Dict(a=Box(-1, 1, (2,))), {"b": [0, 0]}, "lacks a part: KeyError"),
        (Box(-1, 1, (2,)), [0, 0, 0], r"shape is \(3,\), not \(2,\)"),
        (Box(0, 255, (9,), np.uint8), [0], r"size 1 into shape \(9,\)"),
        (Box(0, 1, (40, 40)), np.full((40, 40), 200), "run from 200 to 200.* from 0 to 1"),
        (Box(0, 1, (40, 40)), np.full((40, 40), np.nan), "run from nan"),
        (Box(0, 9, (5, 5, 2), np.uint8), np.zeros((2, 5, 5)), r"not \(5, 5, 2\)"),
        (spaces.Discrete(3), -1, r"-1 is not in Discrete\(3\)"),
    ],
)
def test_an_observation_that_does_not_fit_its_space_is_named(space, observation, message):
    with pytest.raises(InputError, match=message):
        Encoder(space)(observation)
