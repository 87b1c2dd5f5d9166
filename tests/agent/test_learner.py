import copy
import multiprocessing
import os

import numpy as np
import pytest
import torch

from distributed_rl.agent.learner import Learner
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.batch import Batch, take
from distributed_rl.replay.segments import SegmentWriter
from distributed_rl.replay.shard import Shard
from tests.agent.examples import fed

CPU = torch.device("cpu")
SPEC = Spec((5,), 1, 3, atari=False)
SMALL = {"network.hidden": 16, "learner.batch_size": 8, "learner.target_period_updates": 3}
SMALL["learner.precision"] = "float32"


def random_batch(seed, size=8):
    rng = np.random.default_rng(seed)
    return Batch(
        observation=rng.normal(size=(size, 1, 5)).astype(np.float32),
        action=rng.integers(3, size=size),
        reward=rng.normal(size=size).astype(np.float32),
        discount=np.full(size, 0.9, np.float32),
        next_observation=rng.normal(size=(size, 1, 5)).astype(np.float32),
        legal=np.ones((size, 3), bool),
        next_legal=np.eye(3, dtype=bool)[rng.integers(3, size=size)]
        | (rng.random((size, 3)) < 0.5),
        probability=rng.uniform(0.001, 0.1, size).astype(np.float32),
        key=np.arange(size),
    )


def assert_close(ours, theirs, tolerance=1e-6):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=tolerance, err_msg=name)


def test_updates_equal_a_textbook_loop(configure):
    learner = Learner(configure(SMALL, {"learner.max_grad_norm": 0.5}), SPEC, CPU)
    online, target = copy.deepcopy(learner.online), copy.deepcopy(learner.online)
    adam = torch.optim.Adam(online.parameters(), lr=2.5e-4, eps=0.005 / 8)
    for update in range(1, 9):
        learner.train_on([random_batch(update)])
        b, rows = fed([random_batch(update)]), torch.arange(8)
        best = online(b.next_observation, b.next_legal).argmax(1)
        goal = b.reward + 0.9 * target(b.next_observation, b.next_legal)[rows, best].detach()
        weights = (1000 * b.probability) ** -0.4
        errors = goal - online(b.observation, b.legal)[rows, b.action]
        adam.zero_grad()
        (weights / weights.max() * errors**2).mean().backward()
        torch.nn.utils.clip_grad_norm_(online.parameters(), 0.5)
        adam.step()
        if update % 3 == 0:
            target.load_state_dict(online.state_dict())
    assert_close(learner.weights(), online.state_dict())
    assert_close(learner.target.state_dict(), target.state_dict())


def test_each_shard_gets_the_errors_of_its_own_transitions(configure):
    learner = Learner(configure(SMALL, {"learner.lr": 1e-12}), SPEC, CPU)
    parts = [random_batch(0, 5), random_batch(1, 11)]
    _, errors = learner.train_on(parts)
    for part, (keys, error) in zip(parts, errors, strict=True):
        assert np.array_equal(keys, part.key)
        np.testing.assert_allclose(error, learner.update(fed([part])), atol=1e-5)


def test_a_restored_learner_goes_on_exactly_as_the_original(configure):
    original, restored = (Learner(configure(SMALL, seed=seed), SPEC, CPU) for seed in (0, 1))
    original.train_on([random_batch(0, 32)])
    restored.load(*original.state())
    restored.updates = original.updates
    for learner in original, restored:
        torch.manual_seed(0)
        learner.train_on([random_batch(1, 32)])
    for ours, theirs in zip(restored.state(), original.state(), strict=True):
        assert_close(ours, theirs, 0)


def run_rank(config, rank, meeting_file, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=2)
    learner = Learner(config, SPEC, CPU)
    for seed in range(10):
        learner.train_on([take(random_batch(seed), np.arange(4) + 4 * rank)])
    results.put(learner.weights())


@pytest.mark.timeout(120)
def test_two_ranks_make_one_ranks_update_on_the_joined_batch(configure, tmp_path):
    context = multiprocessing.get_context("spawn")
    config, results = configure(SMALL, {"learner.count": 2}), context.Queue()
    for rank in 0, 1:
        context.Process(target=run_rank, args=(config, rank, tmp_path / "meet", results)).start()
    alone = Learner(configure(SMALL), SPEC, CPU)
    for seed in range(10):
        alone.train_on([random_batch(seed)])
    first, second = results.get(), results.get()
    assert_close(first, second, 0)
    assert_close(first, alone.weights())


def test_batches_drawn_together_cover_replay_and_set_their_own_priorities(configure):
    config = configure(SMALL, {"learner.lr": 1e-12, "learner.gamma": 0, "replay.segment_steps": 8})
    writer = SegmentWriter(SPEC, np.ones((2, 3), bool), 8, config.learner.n_step, 0)
    rng, never = np.random.default_rng(0), np.zeros(2, bool)
    while not writer.full:
        writer.observe(rng.normal(size=(2, 5)), rng.normal(size=2), never, never)
        writer.act(rng.integers(3, size=2), np.zeros((2, 3)))
    shard = Shard(config, SPEC, 16, CPU)
    shard.add(writer.cut())
    learner = Learner(config, SPEC, CPU, shard)
    learner.train(40)
    assert learner.updates == 40

    batch = shard.sample(200)
    q = learner.online(batch.observation, batch.legal)[torch.arange(200), batch.action]
    priority = shard.priorities.read(torch.arange(2)).flatten()[batch.key]
    torch.testing.assert_close(priority, (batch.reward - q).abs(), atol=1e-3, rtol=0)
