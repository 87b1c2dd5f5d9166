"""`load_replay`, against what the environments are known to do."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from distributed_rl import InputError, load_policy, load_replay
from distributed_rl.agent.network import QNetwork, to_arrays
from distributed_rl.agent.worker import Worker
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe
from distributed_rl.runs.checkpoint import Counters
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.storage import Snapshot, Storage
from tests.exported_envs import Clock, Everything
from tests.own_envs import Auction

STORED = Path(__file__).parent / "stored"
CLOCK = "tests.exported_envs:Clock"


class Recording:
    """A real worker's random play, saved as the driver saves it."""

    def __init__(self, path, **settings):
        small = {"network.hidden": 8, "replay.min_steps": 0, "replay.capacity": 512}
        self.config = config = load(Config, [small, settings])
        spec = describe(config.games, config.env)
        RunFolder(path).write_config(config)
        self.path, self.storage = path, Storage(path, config, spec, config.games)
        self.weights = to_arrays(QNetwork(config, spec).state_dict())
        games = config.games if config.games[1:] else 2 * config.games
        self.worker = Worker(config, spec, games, np.random.SeedSequence(0), torch.device("cpu"))
        self.steps = []
        """Of each segment."""

    def play(self, rollouts=4, max_steps=10**6, oldest=0):
        for _ in range(rollouts):
            _, segments = self.worker.collect(np.ones(2), max_steps, 0, self.weights)
            first = len(self.steps)
            self.steps += np.count_nonzero(segments.priority, axis=1).tolist()
            self.storage.append_replay(segments, range(first, len(self.steps)), oldest)
        self.storage.hold_replay(list(range(oldest, len(self.steps))))
        self.storage.keep(Snapshot(0, self.weights, {}), Counters(sum(self.steps)))
        return self.path


def whole(run, **options):
    [batch] = load_replay(run, batch_size=10**6, **options)
    return batch


@pytest.mark.parametrize(
    "settings",
    [
        {"learner.n_step": 1},
        {"env.frame_stack": 3, "env.clip_rewards": True},
        {"env.frame_stack": 3, "network.memory": "lstm", "replay.sequence_steps": 8},
    ],
)
def test_each_step_comes_once_as_it_was_played(tmp_path, settings):
    recording = Recording(tmp_path, games=CLOCK, **settings)
    batches = list(load_replay(recording.play(6, max_steps=37), batch_size=50))
    total = sum(recording.steps)
    assert [len(batch.reward) for batch in batches] == [50] * (total // 50) + [total % 50]

    def stack_at(episode, count):
        counts = range(count - settings.get("env.frame_stack", 1) + 1, count + 1)
        return np.squeeze([[episode, each] if each >= 0 else [0, 0] for each in counts])

    seen, endings = set(), set()
    for batch in batches:
        assert list(batch) == [
            *("observation", "action", "reward", "next_observation", "terminated", "truncated")
        ]
        for observation, action, reward, following, *ending in zip(*batch.values(), strict=True):
            episode, count = observation.ravel()[-2:].astype(int)
            assert np.array_equal(observation, stack_at(episode, count))
            assert np.array_equal(following, stack_at(episode, count + 1))
            assert (reward, *ending) == Clock.outcome(count + 1, action)
            seen.add((episode, count))
            endings.add(tuple(ending))
    assert len(seen) == total and len(endings) == 4


@pytest.mark.parametrize("stack", [None, 2])
def test_parts_come_back_in_their_own_spaces(tmp_path, stack):
    settings = {"games": "tests.exported_envs:Everything", "env.frame_stack": stack}
    run = Recording(tmp_path, **settings).play(1)
    batch = whole(run)
    assert load_policy(run)(batch.observation).shape == batch.action.shape
    for side in batch.observation, batch.next_observation:
        assert side["inner"][1] is None
        parts = {key: side[key] for key in side if key != "inner"}
        parts |= {0: side["inner"][0], 2: side["inner"][2]}
        for row in range(len(batch.action)):
            found = {key: part[row, -1] if stack else part[row] for key, part in parts.items()}
            episode, count = found["clock"].astype(int)
            truth = Everything.shows(episode, count)
            truth |= dict(enumerate(truth["inner"]))
            if side is batch.next_observation:
                outcome = batch.reward[row], batch.terminated[row], batch.truncated[row]
                assert outcome == Everything.outcome(count, batch.action[row])
                truth["action_mask"] |= batch.terminated[row]
            for key, value in found.items():
                assert value.dtype == truth[key].dtype and value.shape == truth[key].shape
                np.testing.assert_allclose(value, truth[key], atol=1.001 / 255)
                assert not (stack and count == 0 and parts[key][row, 0].any())


def test_discrete_states_and_their_masks(tmp_path):
    batch = whole(Recording(tmp_path, games="tests.own_envs:Auction").play(), action_masks=True)
    assert np.array_equal(batch.next_observation, batch.action % 3)
    assert np.array_equal(batch.action_mask, Auction.ALLOWED[batch.observation])
    assert np.array_equal(batch.next_action_mask, Auction.ALLOWED[batch.next_observation])
    assert batch.truncated.any() and not batch.terminated.any()


@pytest.mark.parametrize("is_grey", [True, False])
def test_atari_steps_can_be_played_again_in_gymnasium(tmp_path, is_grey):
    env = {"grayscale": is_grey, "sticky_actions": 0, "terminal_on_life_loss": True}
    recording = Recording(tmp_path, games="pong,space_invaders", env=env)
    batch = whole(recording.play(8 if is_grey else 1))
    games = np.repeat(np.arange(len(recording.steps)) % 2, recording.steps)
    for index, name in enumerate(["Pong", "SpaceInvaders"]):
        game = gymnasium.make(f"ale_py:ALE/{name}-v5", frameskip=1, repeat_action_probability=0)
        game = gymnasium.wrappers.AtariPreprocessing(game, noop_max=0, grayscale_obs=is_grey)
        game = gymnasium.wrappers.FrameStackObservation(game, 4, padding_type="zero")
        observation, _ = game.reset(seed=0)
        for row in np.flatnonzero(games == index):
            assert np.array_equal(batch.observation[row], observation)
            observation, *outcome, _ = game.step(batch.action[row])
            assert np.array_equal(batch.next_observation[row], observation)
            assert outcome == [batch.reward[row], batch.terminated[row], batch.truncated[row]]
    assert not is_grey or batch.reward.max() > 1


def test_it_writes_nothing_and_outlasts_a_run_that_goes_on(tmp_path, caplog, plain_logging):
    def listing():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    recording = Recording(tmp_path, games=CLOCK)
    recording.play(oldest=3)
    before = listing()
    assert len(whole(tmp_path).reward) == sum(recording.steps[3:])
    assert listing() == before

    batches = load_replay(tmp_path, batch_size=1)
    recording.play(oldest=6)
    assert len(list(batches)) == sum(recording.steps[6:8])
    assert "had been deleted" in caplog.text


def test_what_cannot_be_given_is_refused(tmp_path):
    off = Recording(tmp_path / "off", games=CLOCK, **{"checkpoint.save_replay": False}).play(1)
    with pytest.raises(InputError, match=r"no saved replay: .*save_replay=false"):
        load_replay(off)
    with pytest.raises(InputError, match="batch_size=0"):
        load_replay(off, batch_size=0)
    with pytest.raises(InputError, match="does not exist"):
        load_replay(tmp_path / "missing")
    with pytest.raises(InputError, match="format version 1"):
        load_replay(STORED / "version-1")
    mixed = Recording(tmp_path / "mixed", games=f"{CLOCK},MountainCar-v0").play(1)
    with pytest.raises(InputError, match="which game a step is from"):
        load_replay(mixed)

    run = shutil.copytree(STORED / "version-2", tmp_path / "stored")
    assert whole(run).observation.shape == (80, 4, 36, 36)
    [piece] = run.glob("replay/pieces/*")
    piece.write_bytes(piece.read_bytes()[:-1])
    with pytest.raises(InputError, match="is damaged"):
        whole(run)
    piece.unlink()
    with pytest.raises(InputError, match="have been deleted"):
        whole(run)


@pytest.mark.parametrize("is_saved_between", [False, True])
def test_steps_of_version_1_are_left_out_after_a_resume(
    tmp_path, caplog, plain_logging, is_saved_between
):
    recording = Recording(tmp_path, games=CLOCK)
    _, segments = recording.worker.collect(np.ones(2), 10**6, 0, recording.weights)
    recording.storage.append_replay(segments._replace(facts={}), [0, 1], 0)
    recording.steps += [1, 1]
    if is_saved_between:
        with pytest.raises(InputError, match="format version 1"):
            whole(recording.play(0))
    assert len(whole(recording.play()).reward) == sum(recording.steps[2:])
    assert f"Left out {segments.steps} steps of format version 1" in caplog.text
