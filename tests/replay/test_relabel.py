"""Relabelled segments against those of a worker that had the new settings all along."""

import numpy as np
import pytest
import torch

from distributed_rl.agent.learner import Learner
from distributed_rl.agent.worker import Worker
from distributed_rl.envs.spec import describe
from distributed_rl.replay.relabel import relabelled
from distributed_rl.replay.segments import Segments

CPU, ENVS, SLOTS = torch.device("cpu"), 2, 40
CARTPOLE = {"games": "CartPole-v1", "env.frame_stack": 3, "env.kwargs.max_episode_steps": 15}
WITH_MEMORY = CARTPOLE | {"network.memory": "lstm", "replay.sequence_steps": 8}
BREAKOUT = {"games": "breakout", "env.screen_size": 36, "env.max_frames": 500}


@pytest.fixture
def random_play(configure):
    """The same steps, whatever the settings of learning."""

    def play(*settings):
        config = configure({"network.hidden": 8, "replay.segment_steps": SLOTS}, *settings)
        spec = describe(config.games, config.env)
        weights = Learner(config, spec, CPU).weights()
        worker = Worker(config, spec, config.games * ENVS, np.random.SeedSequence(0), CPU)
        rounds = [worker.collect(np.ones(ENVS), 10**6, 0, weights)[1] for _ in range(4)]
        return Segments.join(rounds), config, spec

    return play


def assert_same_steps(ours, theirs, slots=slice(None)):
    is_step = theirs.priority[:, slots] != 0
    assert ours.frames.shape == theirs.frames.shape
    for name in "stacks", "reward", "discount":
        np.testing.assert_allclose(*(getattr(s, name)[:, slots][is_step] for s in (ours, theirs)))


@pytest.mark.parametrize(
    ("task", "change"),
    [
        (CARTPOLE, {"learner.gamma": 0.5}),
        (CARTPOLE, {"learner.n_step": 1}),
        (WITH_MEMORY, {"learner.gamma": 0.5}),
        (BREAKOUT, {"env.terminal_on_life_loss": True, "env.clip_rewards": False}),
    ],
)
def test_returns_are_those_of_the_new_settings(random_play, task, change):
    stored, _, _ = random_play(task)
    wanted, config, spec = random_play(task, change)
    assert not np.array_equal(stored.discount, wanted.discount)
    assert_same_steps(relabelled(stored, config, spec), wanted)


def test_a_larger_n_reaches_as_far_as_frames_were_stored(random_play):
    stored, before, spec = random_play(CARTPOLE)
    wanted, config, _ = random_play(CARTPOLE, {"learner.n_step": 6})
    longer = relabelled(stored, config, spec)
    assert_same_steps(longer, wanted, slice(SLOTS - 3))
    for segments in longer, relabelled(longer, config, spec):
        assert_same_steps(relabelled(segments, before, spec), stored)
        assert segments.stacks.max() == stored.stacks.max()
        assert np.array_equal(segments.reward[:, -1], stored.reward[:, -1])
