"""R2D2 through Ray."""

import pytest

from distributed_rl import evaluate, load_policy, train
from distributed_rl.runs.folder import RunFolder

CHAIN = {
    "games": "tests.own_envs:Chain",
    "env.kwargs.length": 4,
    "network.hidden": 32,
    "replay": {"sequence_steps": 8, "burn_in_steps": 2, "samples_per_step": 8},
    "wandb.mode": "disabled",
    "eval.period_steps": None,
}


def score(run):
    [game] = evaluate(run, episodes=40, random=False, epsilon=0)["games"].values()
    return game["mean"]


def test_it_recalls_a_sign_across_a_resume(local_ray, tmp_path):
    train("r2d2", CHAIN, {"learner.lr_schedule_steps": 8000}, total_steps=2000, run_dir=tmp_path)
    train(total_steps=8000, run_dir=tmp_path)
    assert RunFolder(tmp_path).last_row()["replay/size"] == 8000
    assert score(tmp_path) == 1  # a guess scores 0


@pytest.mark.slow
def test_two_learners_recall_it_from_shard_actors(local_ray, tmp_path):
    layout = {"learner.count": 2, "replay.placement": "actors"}
    result = train("r2d2", CHAIN, layout, total_steps=8000, run_dir=tmp_path)
    assert score(result) == 1 and load_policy(result).config.network.has_memory
