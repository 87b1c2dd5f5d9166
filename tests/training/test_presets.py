"""Each agent, through Ray, on a task that needs two frames and one step of bootstrapping."""

import numpy as np
import pytest
import torch

from distributed_rl.agent.inference import Inference
from distributed_rl.errors import InputError
from distributed_rl.runs import checkpoint
from distributed_rl.training.train import train
from tests.toy_envs import Direction

# The size of the run changes. What makes a preset its own agent does not.
SMALL = {
    "games": "tests.toy_envs:Direction-v0",
    "total_steps": 8000,
    "stop_at_return": 1,
    "env.frame_stack": 2,
    "network.hidden": 64,
    "learner": {"batch_size": 32, "lr": 1e-3, "target_period_updates": 20, "device": "cpu"},
    "exploration.anneal_steps": 600,
    "workers": {"count": 1, "envs": 4, "weights_period_updates": 4},
    "replay": {"capacity": 4000, "min_steps": 200, "samples_per_step": 4},
    "checkpoint.save_replay": False,
    "cluster.cpus": 1,
    "wandb.mode": "disabled",
    "eval.period_steps": None,
}


def greedy_score(path, episodes=100):
    saved = checkpoint.read(path)
    infer = Inference(saved.config, saved.spec, torch.device("cpu"), torch.float32, exploring=False)
    infer.load(saved.network)
    envs = [Direction() for _ in range(episodes)]
    frames = [[env.reset(seed=seed)[0], env.step(0)[0]] for seed, env in enumerate(envs)]
    actions = infer(np.array(frames)[:, :, None], np.ones((episodes, 4), bool)).argmax(1)
    return np.mean([env.step(action)[1] for env, action in zip(envs, actions, strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("dqn", {}),
        ("classic", {}),
        ("rainbow", {}),
        ("strong", {"network.impala_width": 1}),
        ("dqn", {"network.trunk": "tests.agent.examples:SmallConvolution"}),
    ],
    ids=["dqn", "classic", "rainbow", "strong", "own_trunk"],
)
def test_the_agent_solves_the_pixel_task(preset, changes, local_ray, tmp_path):
    result = train(preset, SMALL, changes, run_dir=tmp_path)
    assert greedy_score(result.checkpoint) >= 0.9  # chance is 0.25


def test_a_trunk_that_cannot_be_imported_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="no_such_module:Net: cannot import it"):
        train(SMALL, {"network.trunk": "no_such_module:Net"}, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
