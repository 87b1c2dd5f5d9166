"""DQN through real Ray actors, on tasks whose answers are known."""

import numpy as np
import pytest
import torch

from distributed_rl import train
from distributed_rl.agent.inference import Inference
from distributed_rl.runs import checkpoint
from tests.toy_envs import Ring

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]

QUIET = {"wandb.mode": "disabled", "checkpoint.save_replay": False, "workers.count": 1}
QUIET |= {"eval.period_steps": None}


@pytest.mark.parametrize(
    "variant",
    [
        ["classic"],
        ["dqn", {"replay.placement": "actors", "replay.shards": 2, "learner.loss": "huber"}],
    ],
    ids=["classic", "prioritized-shards"],
)
def test_it_reaches_the_exact_q_of_a_small_mdp_with_a_time_limit(tmp_path, variant):
    exact = np.zeros((4, 3))
    for _ in range(200):
        for state, action in np.ndindex(4, 3):
            after, reward, ended = Ring.model(state, action)
            exact[state, action] = reward + 0.8 * exact[after].max() * (not ended)

    result = train(
        *variant,
        QUIET,
        {"learner": {"gamma": 0.8, "n_step": 1, "lr": 1e-3, "batch_size": 64}},
        {"learner.target_period_updates": 40, "network.hidden": 64, "exploration.end": 1},
        {"replay": {"capacity": 4000, "min_steps": 500, "samples_per_step": 8}},
        games="tests.toy_envs:Ring-v0",
        total_steps=14_000,
        run_dir=tmp_path,
    )
    saved = checkpoint.read(result.checkpoint)
    infer = Inference(saved.config, saved.spec, torch.device("cpu"), torch.float32, False)
    infer.load(saved.network)
    q = infer(np.eye(4, dtype=np.float32)[:, None], np.ones((4, 3), bool))
    np.testing.assert_allclose(q, exact, atol=0.05)


def test_it_solves_cartpole(tmp_path):
    result = train(
        "dqn",
        QUIET,
        {"learner.batch_size": 128, "learner.lr": 1e-3, "learner.target_period_updates": 50},
        {"network.hidden": 64, "exploration.anneal_steps": 20_000},
        {"replay": {"capacity": 100_000, "min_steps": 1000, "samples_per_step": 4}},
        games="CartPole-v1",
        total_steps=800_000,
        stop_at_return=475,
        run_dir=tmp_path,
    )
    assert result.stopped_by == "stop_at_return" and result.recent_return >= 475


def test_the_cnn_solves_a_task_that_needs_two_frames(tmp_path):
    result = train(
        "dqn",
        QUIET,
        {"learner.batch_size": 32, "learner.target_period_updates": 50},
        {"exploration.anneal_steps": 3000, "network.hidden": 128},
        {"replay": {"capacity": 10_000, "min_steps": 500, "samples_per_step": 4}},
        games="tests.toy_envs:Direction-v0",
        total_steps=40_000,
        stop_at_return=0.95,
        run_dir=tmp_path,
    )
    assert result.stopped_by == "stop_at_return"  # guessing earns 0.25
