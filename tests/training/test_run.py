"""Whole runs on real Ray: the ratio, live workers, resuming, and failing."""

import logging
import random
import re
import shutil
import signal
import time

import gymnasium
import numpy as np
import pytest

from distributed_rl import InputError, RunError, train
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.lookup import find_checkpoint

pytestmark = pytest.mark.usefixtures("local_ray")

SMALL = {
    "games": "CartPole-v1",
    "total_steps": 20_000,
    "log_period_seconds": 0.05,
    "wandb.mode": "disabled",
    "eval.period_steps": None,
    "network": {"hidden": 32, "standardize": False},
    "workers": {"count": 2, "envs": 4},
    "learner": {"batch_size": 64, "optimizer": "adam", "lr": 2.5e-4},
    "exploration.anneal_steps": 40_000,
    "replay": {"capacity": 10_000, "min_steps": 2000, "samples_per_step": 2},
}


@pytest.fixture(scope="module")
def first_run(local_ray, tmp_path_factory):
    return train(SMALL, run_dir=tmp_path_factory.mktemp("first")).run_dir


@pytest.fixture
def folder(first_run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "distributed_rl")
    return RunFolder(shutil.copytree(first_run, tmp_path / "run"))


def test_the_replay_ratio_holds_throughout(folder):
    rows = folder.rows()
    assert (rows[-1]["global_step"], rows[-1]["updates"]) == (20_000, 18_000 * 2 // 64)
    for row in rows:
        owed = max(0, row["global_step"] - 2000) - row["updates"] * 32
        assert 0 <= owed <= 2 * 256  # two rounds of the workers
    assert 9000 < rows[-1]["replay/size"] <= 10_016


def test_live_workers_get_new_weights_and_the_scheduled_epsilon(folder):
    rows = [row for row in folder.rows() if row["global_step"] > 4000]
    assert np.median([row["workers/policy_lag_updates"] for row in rows]) < 100
    assert rows[-1]["charts/epsilon"] == pytest.approx(0.505, abs=0.1)
    assert rows[0]["charts/epsilon"] > rows[-1]["charts/epsilon"]


def test_under_the_ladder_each_environment_keeps_its_own_epsilon(tmp_path):
    keys = set()

    def watch(row):
        keys.update(key for key in row if "by_epsilon" in key)
        if len(keys) == 8:  # one worker may start seconds after the other
            signal.raise_signal(signal.SIGTERM)

    train(SMALL, {"exploration.kind": "ladder"}, total_steps=10**6, run_dir=tmp_path, on_row=watch)
    assert keys == {f"returns_by_epsilon/{0.4**power:.2g}" for power in range(1, 9)}


def test_a_resume_loads_replay_into_other_shards_and_goes_straight_on(folder, caplog):
    before = folder.rows()
    result = train(
        {"replay.shards": 3, "workers.count": 1}, run_dir=folder.path, total_steps=24_000
    )
    rows = folder.rows()
    assert rows[: len(before)] == before
    assert (np.diff([row["global_step"] for row in rows]) > 0).all()
    assert (np.diff([row["wall_time"] for row in rows]) > 0).all()
    assert "steps of saved replay" in caplog.text and rows[len(before)]["replay/size"] > 8500
    assert rows[len(before)]["charts/epsilon"] < 0.51
    assert result.updates == 22_000 * 2 // 64
    state = checkpoint.read(result.checkpoint, training_state=True).training_state
    assert {float(v) for k, v in state.items() if k.endswith(".step")} == {result.updates}


def test_without_saved_replay_a_resume_refills_before_any_update(folder, caplog):
    shutil.rmtree(folder.path / "replay")
    updates = folder.rows()[-1]["updates"]
    result = train(SMALL, run_dir=folder.path, total_steps=24_000, log_period_seconds=0.001)
    assert "No replay was saved" in caplog.text
    assert {r["updates"] for r in folder.rows() if 20_000 < r["global_step"] <= 22_000} == {updates}
    assert result.updates == (24_000 - 2 * 2000) * 2 // 64


def test_a_resume_refuses_another_experiment_by_name(folder):
    before = folder.config_file.read_text()
    with pytest.raises(InputError, match=r"cannot change learner\.lr \(0\.00025 → 0\.1\)"):
        train({"learner.lr": 0.1}, run_dir=folder.path, total_steps=10**6)
    assert folder.config_file.read_text() == before


def test_a_config_file_that_was_cut_short_or_edited_changes_no_setting(folder):
    whole, trained = folder.config_file.read_text(), checkpoint.read(find_checkpoint(folder.path))
    folder.config_file.write_text(whole.replace("gamma: 0.99", "gamma: 0.9"))
    with pytest.raises(InputError, match=r"cannot change learner\.gamma \(0\.99 → 0\.9\)"):
        train(run_dir=folder.path, total_steps=20_100)
    folder.config_file.write_text(whole[: whole.index("learner:")])
    resumed = checkpoint.read(train(run_dir=folder.path, total_steps=20_100).checkpoint).config
    assert (resumed.learner, resumed.replay) == (trained.config.learner, trained.config.replay)


def test_repeating_a_finished_run_changes_nothing(folder):
    before = folder.rows()
    assert train(SMALL, run_dir=folder.path).steps == 20_000
    assert folder.rows() == before


def test_repeating_a_run_that_ended_with_no_update_is_still_no_success(folder):
    record = find_checkpoint(folder.path) / checkpoint.RECORD_FILE
    record.write_text(re.sub(r'"updates": \d+', '"updates": 0', record.read_text()))
    with pytest.raises(RunError, match="no update made"):
        train(SMALL, run_dir=folder.path)


def test_init_from_starts_from_the_weights_and_keeps_the_record_of_games(folder, tmp_path):
    from gymnasium.envs.classic_control import CartPoleEnv

    gymnasium.register("OnlyInThisProcess-v0", CartPoleEnv)
    child = {"games": "OnlyInThisProcess-v0", "init_from": folder.path, "total_steps": 2032}
    result = train(SMALL, child, run_dir=tmp_path / "child")
    saved, parent = (checkpoint.read(find_checkpoint(p)) for p in (result.run_dir, folder.path))
    assert saved.trained_on == ["CartPole-v1", "OnlyInThisProcess-v0"]
    # One step of Adam moves no weight by more than the step size.
    assert all(np.allclose(saved.network[k], v, 0, 2.6e-4) for k, v in parent.network.items())

    for mistake, message in (
        ({"held_out": "CartPole-v1"}, "cannot be held out"),
        ({"network.hidden": 8}, "needs --network.hidden=32"),
        ({"games": "pong"}, "cannot play pong"),
    ):
        with pytest.raises(InputError, match=message):
            train(SMALL, child, mistake, run_dir=tmp_path / "refused")


def test_a_loss_that_is_not_finite_stops_the_run_and_names_a_good_checkpoint(tmp_path):
    with pytest.raises(RunError, match=r"(?s)not finite.*last good checkpoint is .*step-\d+"):
        train(
            SMALL,
            {"checkpoint.period_minutes": 0.001, "checkpoint.keep": 2},
            games="tests.toy_envs:Explosive-v0",
            run_dir=tmp_path,
        )
    assert len(checkpoint.all_in(tmp_path)) == 2
    saved = checkpoint.read(find_checkpoint(tmp_path))
    assert all(np.isfinite(array).all() for array in saved.network.values())


@pytest.mark.slow
def test_a_bug_in_an_environment_ends_the_run_with_its_traceback(tmp_path):
    with pytest.raises(RunError, match=r"(?s)toy_envs\.py.*a bug in the user's environment"):
        train(SMALL, {"workers.count": 1}, games="tests.toy_envs:AlwaysFails-v0", run_dir=tmp_path)


@pytest.mark.slow
def test_an_environment_that_fails_now_and_then_is_replaced_with_the_cause_shown(tmp_path, caplog):
    settings = {"games": "tests.toy_envs:Buggy-v0", "workers.count": 1, "total_steps": 3600}
    assert train(SMALL, settings, run_dir=tmp_path).updates == 1600 * 2 // 64
    assert caplog.text.count("a bug in the user's environment") >= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trunk", "cause"), [("Aborts", "was lost"), ("FailsToLearn", "NCCL error")]
)
def test_a_learner_that_never_makes_an_update_is_no_success(tmp_path, trunk, cause):
    settings = {"games": "tests.toy_envs:Left-v0", "network.trunk": f"tests.agent.examples:{trunk}"}
    with pytest.raises(RunError, match=f"learner 0 .*{cause}"):
        train("debug", settings, {"wandb.mode": "disabled"}, run_dir=tmp_path)


def test_a_run_too_short_for_an_update_is_refused(tmp_path):
    with pytest.raises(InputError, match="for even one update"):
        train(SMALL, total_steps=2010, run_dir=tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"replay.shards": 2},
        {"games": "pong", "total_steps": 2600, "workers.envs": 2, "replay.samples_per_step": 4},
    ],
    ids=["shard-actors", "atari"],
)
def test_deterministic_runs_give_the_same_weights_bit_for_bit(tmp_path, layout):
    def stall(_):
        time.sleep(random.uniform(0, 0.03))

    settings = [SMALL, {"deterministic": True, "total_steps": 8000}, layout]
    first = train(*settings, run_dir=tmp_path / "a")
    second = train(
        *settings, {"checkpoint.period_minutes": 0.005}, run_dir=tmp_path / "b", on_row=stall
    )
    records = [checkpoint.record_of(result.checkpoint) for result in (first, second)]
    assert records[0].sha256 == records[1].sha256
    assert records[0].counters.recent_returns == records[1].counters.recent_returns
