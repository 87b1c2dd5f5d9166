"""Whole runs on users' environments, through Ray."""

import logging

import numpy as np
import pytest

from distributed_rl import RunError, evaluate, load_policy, train, transfer
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.lookup import find_checkpoint
from tests import own_envs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]

QUIET = {"wandb.mode": "disabled", "network.hidden": 16}


def test_a_notebook_s_flaky_environment_in_parts_trains_resumes_and_is_scored(tmp_path, caplog):
    class Mine(own_envs.Robot):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 50:
                raise ConnectionError("the simulator went away")
            return super().step(action)

    caplog.set_level(logging.INFO, "distributed_rl")
    settings = {"learner.objective": "tests.agent.examples:PredictsReward", "replay.shards": 2}
    settings |= {"env.wrappers": {own_envs.Scaled: {"factor": 0, "offset": 2}}}
    train("debug", QUIET, settings, games=Mine, total_steps=600, run_dir=tmp_path)
    result = train({"eval.period_steps": 900}, run_dir=tmp_path, total_steps=900)

    last = RunFolder(tmp_path).last_row()
    rows = RunFolder(tmp_path).rows()
    assert result.recent_return == 2 and last["replay/size"] == 900
    assert last["restarts/env"] >= 4 and last["restarts/worker"] == 0
    assert "Mine raised ConnectionError: the simulator went away; dropping" in caplog.text
    assert "Left out: order (Text)" in caplog.text
    assert {"info/is_success", "objective/reward_error", "eval/success_rate"} <= set().union(*rows)
    state = checkpoint.read(result.checkpoint, training_state=True).training_state
    assert state["objective.calls"] == result.updates > 0
    assert evaluate(tmp_path, episodes=2)["games"]["Mine"]["returns"] == [2, 2]
    assert load_policy(tmp_path)(Mine().reset()[0]) in Mine.action_space


def test_a_bad_reward_is_named_and_what_was_learned_is_saved_and_transfers(tmp_path):
    expected = r"(?s)of an episode, .*Spoils gave a reward of nan.*last good checkpoint is"
    with pytest.raises(RunError, match=expected):
        train("debug", QUIET, {"workers.envs": 2}, games=own_envs.Spoils, run_dir=tmp_path / "a")
    saved = checkpoint.read(find_checkpoint(tmp_path / "a"))
    assert saved.counters.steps > 500 and saved.counters.updates and not saved.counters.restarts
    assert all(np.isfinite(array).all() for array in saved.network.values())

    other = {"games": "seen", "env": {"kwargs.length": 2}, "episodes": 2, "total_steps": 300}
    [kinds] = transfer(tmp_path / "a", "debug", **other)["games"].values()
    assert {
        kind: (each["held_out"], each["lengths"])
        for kind, each in kinds.items()
        if kind != "random"
    } == {
        "zero_shot": (True, [2, 2]),
        "fine_tuned": (False, [2, 2]),
        "scratch": (False, [2, 2]),
    }


def test_environments_that_wait_overlap_and_show_progress_before_a_segment_is_full(
    tmp_path, caplog
):
    caplog.set_level(logging.INFO, "distributed_rl")
    settings = {"env.kwargs": {"seconds": 0.1, "length": 99}, "log_period_seconds": 0.1}
    result = train(
        "debug", QUIET, settings, games=own_envs.Waits, total_steps=400, run_dir=tmp_path
    )
    assert result.steps == 400 and RunFolder(tmp_path).last_row()["restarts/worker"] == 0
    assert "side by side" in caplog.text and "steps played towards" in caplog.text
