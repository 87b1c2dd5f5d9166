"""On a GPU, at a real run's sizes: a ring beyond 2³² bytes, whole batches, cuDNN's autotuning."""

import numpy as np
import pytest
import torch

from distributed_rl.agent.inference import Inference
from distributed_rl.agent.learner import Learner
from distributed_rl.agent.worker import Worker
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe
from distributed_rl.evaluation.policy import Greedy
from distributed_rl.replay.batch import to_numpy
from distributed_rl.replay.sequences import shard_for
from distributed_rl.replay.shard import Shard
from distributed_rl.runs.checkpoint import Checkpoint, Counters
from distributed_rl.runs.run_config import config_of_run
from tests.agent.examples import CPU, ON_GPU, fed

pytestmark = ON_GPU
GPU = torch.device("cuda")


@pytest.fixture(autouse=True)
def autotuning(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)


@pytest.fixture
def one_nccl_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/meet", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def played(preset, **settings):
    """A round of Breakout, from a worker on the GPU."""
    config = config_of_run([preset, {"games": "breakout"}, settings])
    spec = describe(config.games, config.env)
    worker = Worker(config, spec, config.games * 16, np.random.SeedSequence(0), GPU, threads=2)
    return config, spec, worker.collect(np.ones(16), 10**9, 0, None)[1]


def stacks(config, spec, segments, count):
    shard = Shard(config, spec, 1024, CPU)
    shard.add(segments)
    batch = to_numpy(shard.sample(count))
    return batch.observation, batch.legal


@pytest.mark.parametrize("preset", ["dqn", "quick", "rainbow", "strong", "r2d2"])
def test_a_captured_rank_learns_what_an_eager_one_does(preset, one_nccl_rank):
    config, spec, segments = played(preset)
    # Something to learn: each action has a reward of its own, and ends the episode.
    reward = (segments.action % 3 - 1).astype(np.float32)
    segments = segments._replace(reward=reward, discount=0 * segments.discount)
    losses = []
    for captured in True, False:
        settings = {"learner.cuda_graph": captured, "replay.priority_exponent": 0.2}
        shard = shard_for(config, spec, 600_000, GPU)
        while shard.add(segments).inserted_steps < 600_000:
            pass
        learner = Learner(load(Config, [config, settings]), spec, GPU, shard)
        torch.manual_seed(0)
        first, _, last = learner.train(5), learner.train(100), learner.train(20)
        assert first.why_eager is None and last.loss < first.loss / 2
        losses.append(first.loss)
    assert losses[0] == pytest.approx(losses[1], rel=0.2)


def test_the_far_end_of_a_large_ring_gives_back_its_own_frames():
    config, spec, segments = played("dqn")
    large, small = Shard(config, spec, 700_000, GPU), Shard(config, spec, 512, CPU, packed=True)
    unused = segments._replace(frames=~segments.frames, priority=0 * segments.priority)
    for _ in range(690_000 // 512):
        large.add(unused)
    large.add(segments), small.add(segments)
    truth = fed([to_numpy(small.sample(20_000))])
    row_of = {key: row for row, key in enumerate(truth.key.tolist())}
    ours = large.sample(64)
    rows = [row_of[key % 512] for key in ours.key.tolist() if key % 512 in row_of]
    assert len(rows) == 64 and torch.equal(
        ours.next_observation.cpu(), truth.next_observation[rows]
    )


@pytest.mark.parametrize("preset", ["dqn", "quick"])
def test_a_workers_graph_follows_new_weights_and_new_screens(preset):
    config, spec, segments = played(preset, learner={"zero_head": False})
    ours = Inference(config, spec, GPU, torch.bfloat16, exploring=True)
    truth = Inference(config, spec, CPU, torch.float32, exploring=True)
    for seed in range(3):
        weights = Learner(config.model_copy(update={"seed": seed}), spec, CPU).weights()
        ours.load(weights), truth.load(weights)
        inputs = stacks(config, spec, segments, 32)
        np.testing.assert_allclose(ours(*inputs), truth(*inputs), atol=0.03)


@pytest.mark.parametrize("preset", ["dqn", "strong"])
def test_an_evaluation_makes_the_cpus_moves(preset, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    config, spec, segments = played(preset)
    saved = Checkpoint(config, spec, Counters(), [], Learner(config, spec, CPU).weights(), None)
    ours, truth = Greedy(saved, GPU), Greedy(saved)
    for count in 32, 5, 1:
        inputs = stacks(config, spec, segments, count)
        np.testing.assert_allclose(ours(*inputs), truth(*inputs), atol=1e-5)
        assert np.array_equal(ours(*inputs).argmax(1), truth(*inputs).argmax(1))
