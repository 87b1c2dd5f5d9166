"""`drl status` and `drl stop`, beside runs in other processes."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from distributed_rl import InputError, RunError, status, stop
from distributed_rl.cli.main import main
from distributed_rl.runs import checkpoint
from distributed_rl.runs.activity import StatusFile
from distributed_rl.runs.folder import RunFolder

STORED = Path(__file__).parents[1] / "runs/stored"
ENDLESS = ["debug", "--games=CartPole-v1", "--total_steps=1e9", "--wandb.mode=disabled"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def only_run(*folders):
    [run] = status(*folders)["runs"]
    return run


@contextlib.contextmanager
def started(run_dir, *arguments):
    """Until `run_dir` has made a new update."""
    known = RunFolder(run_dir).last_row().get("updates", 0)
    command = [sys.executable, "-m", "distributed_rl", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while RunFolder(run_dir).last_row().get("updates", 0) <= known:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.2)
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_run_is_stopped_with_a_checkpoint_and_a_killed_one_is_not_running():
    with started("runs/a", "train", *ENDLESS, "--run_dir=runs/a") as process:
        run = only_run()
        assert (run["run_dir"], run["state"]) == ("runs/a", "running")
        assert run["seconds_left"] == pytest.approx(1e9 / run["steps_per_second"], rel=0.01)
        assert main(["stop", "runs/a"]) == 0
        run = only_run()
        assert (run["state"], run["reason"]) == ("stopped", "drl stop")
        assert run["steps"] == checkpoint.latest_record(Path("runs/a")).counters.steps
        assert process.wait(60) == 130

    with started("runs/a", "train", "--run_dir=runs/a") as process:
        assert only_run()["state"] == "running"
        process.kill()
        process.wait()
        assert only_run()["state"] == "failed" and "killed" in only_run()["reason"]
    assert stop("runs/a") == []


@pytest.mark.slow
def test_a_sweep_is_listed_and_stopped_as_a_whole():
    arguments = ("sweep", *ENDLESS, "--seeds=3", "--parallel=1", "--run_dir=runs/s")
    with started("runs/s/CartPole-v1,seed=0", *arguments) as process:
        runs = {"running": 1, "waiting": 2}
        assert status()["sweeps"] == [{"run_dir": "runs/s", "state": "running", "runs": runs}]
        stop("runs/s")
        assert process.wait(60) == 130
        assert "Runs: 1 stopped, 2 waiting." in process.stderr.read()
    assert status()["sweeps"][0]["state"] == only_run()["state"] == "stopped"
    assert checkpoint.all_in(Path("runs/s/CartPole-v1,seed=0"))


def test_a_failure_gives_its_cause_and_a_refusal_changes_nothing(capsys):
    folder = RunFolder("runs/\x1b[2Jx")
    with pytest.raises(RunError), folder.lock(), StatusFile(folder.path, 100, None) as file:
        folder.config_file.touch()
        file.has_begun = True
        folder.append({"global_step": 40, "charts/SPS": 10.0, "charts/recent_return": 2.5})
        assert only_run()["seconds_left"] == 6
        raise RunError("the loss is not finite\nThere is no checkpoint.")
    with pytest.raises(InputError), folder.lock(), StatusFile(folder.path, 900, None):
        raise InputError("too many workers")

    assert main(["status"]) == 0
    header, line = capsys.readouterr().out.splitlines()
    assert header.split() == ["run", "state", "steps", "return", "steps/s", "left", "why"]
    assert " ".join(line.split()) == r"runs/\x1b[2Jx failed 40/100 2.5 10 - the loss is not finite"


def test_runs_of_version_1_and_damaged_files_are_listed(capsys):
    for name in "whole", "damaged":
        shutil.copytree(STORED / "version-1", f"runs/deep/{name}")
    for file in ".status.json", "metrics.jsonl", "checkpoints/step-80/checkpoint.json":
        Path("runs/deep/damaged", file).write_text("[1, 2\n")
    assert main(["status", "--json"]) == 0
    damaged, whole = json.loads(capsys.readouterr().out)["runs"]
    assert (whole["state"], whole["steps"]) == ("finished", 80)
    assert (damaged["state"], damaged["steps"]) == ("stopped", 0)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("status", 0, "There is no run in runs."),
        ("status nothing", 2, "nothing does not exist"),
        ("stop nothing", 2, "nothing does not exist"),
        ("stop .", 2, "there is no run in ."),
    ],
)
def test_no_run_is_said_in_one_line(arguments, code, message, capsys):
    assert main(arguments.split()) == code
    [line] = "".join(capsys.readouterr()).splitlines()
    assert message in line
