"""One real run under default settings, and what it keeps when things go wrong around it."""

import contextlib
import resource
import signal

import psutil
import pytest

from benchmarks.kills import kill_actor
from benchmarks.local_cluster import Driver
from distributed_rl.runs import checkpoint
from distributed_rl.runs.saved_replay import SavedReplay

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def running(run_dir, *settings):
    driver = Driver(run_dir, "--games=CartPole-v1", "--total_steps=1e7", *settings)
    try:
        driver.until_learning()
        yield driver
    finally:
        driver.stop(signal.SIGKILL)


def saved_steps(run_dir):
    """The last checkpoint's step, and the steps in its replay."""
    record = checkpoint.latest_record(run_dir)
    replay = SavedReplay(run_dir, record.spec, 10**6)
    numbers = replay.open(record.counters.steps).numbers
    return record.counters.steps, replay.read(numbers).segments.steps


def test_a_lost_learner_a_full_disk_and_a_killed_driver_all_leave_replay_whole(tmp_path):
    run_dir = tmp_path / "run"
    with running(run_dir, "--checkpoint.period_minutes=60") as driver:
        driver.until(lambda: driver.row["updates"] > 50)
        assert not checkpoint.all_in(run_dir)
        assert kill_actor(driver, "learner")["steps_lost"] == 0
        assert "made since then will be made again" in driver.log
        assert driver.stop(signal.SIGHUP) == 128 + signal.SIGHUP
    stopped_at, in_replay = saved_steps(run_dir)
    assert in_replay == stopped_at

    with running(run_dir, "--checkpoint.period_minutes=0.02") as driver:
        driver.until(lambda: "saved replay" in driver.log)
        process = psutil.Process(driver.process.pid)
        limits = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # less than the weights
        driver.until(lambda: "Cannot save the run: File too large" in driver.log)
        process.rlimit(resource.RLIMIT_FSIZE, limits)
        driver.until_learning()
        driver.until(lambda: "saved again" in driver.log)
    killed_at, in_replay = saved_steps(run_dir)
    assert in_replay == killed_at > stopped_at

    with running(run_dir) as driver:
        driver.until(lambda: f"with {killed_at:,} steps of saved replay" in driver.log)
        assert "refilling" not in driver.log
