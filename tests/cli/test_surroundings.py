"""Commands whose terminal closes or whose process is killed, on machines that are set up oddly."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest

from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.lookup import find_checkpoint
from distributed_rl.signals import signals
from tests.faults import refusing_proxy, subreaper, survivors
from tests.made_up import scored_run

DRL = [sys.executable, "-m", "distributed_rl"]
ENDLESS = ["debug", "--games=CartPole-v1", "--total_steps=1e9"]
# Makes standard error the controlling terminal, so that the kernel sends SIGHUP when it closes.
IN_TERMINAL = "import os, sys; os.login_tty(2); os.execv(sys.argv[1], sys.argv[1:])"

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def wait_until(condition, process, pause=lambda: time.sleep(0.1)):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        pause()


def rows_with_updates(run):
    return sum(row["updates"] > 0 for row in RunFolder(run).rows())


def test_a_hangup_is_ignored_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with signals() as interrupted:
            signal.raise_signal(signal.SIGHUP)
            assert interrupted() is None
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("encoding", ["ascii", "latin-1"])
def test_output_is_utf_8_in_any_locale(encoding):
    command = [*DRL, "train", "--wandb.project=café ε", "--print_config"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": encoding})
    assert "project: café ε" in printed.decode()


@pytest.mark.parametrize("arguments", ["--help", "train --help", "train --print_config"])
def test_a_reader_that_has_gone_is_no_error(arguments, closed_pipe):
    done = subprocess.run([*DRL, *arguments.split()], stdout=closed_pipe, stderr=subprocess.PIPE)

    assert (done.returncode, done.stderr) == (0, b"")


def test_tables_into_a_closed_pipe_are_no_error(tmp_path, closed_pipe):
    run = scored_run(tmp_path / "run", {"CartPole-v1": [9, 9]})
    command = [*DRL, "eval", run, "--episodes=2", "--random=false"]
    done = subprocess.run(command, stdout=closed_pipe, stderr=subprocess.PIPE, text=True)

    assert done.returncode == 0 and "Error" not in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("--help >/dev/full", 1, "drl: cannot write to standard output: No space left on device\n"),
        ("trian 2>/dev/full", 2, ""),
        ("trian >&- 2>&-", 2, ""),
    ],
)
@on_linux
def test_the_exit_status_stays_true_when_output_cannot_be_written(ending, status, said):
    done = subprocess.run(f"{' '.join(DRL)} {ending}", shell=True, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (status, said)


@pytest.mark.slow
def test_closing_the_terminal_saves_a_damaged_run_that_has_a_long_tmpdir(tmp_path, read_back):
    run = RunFolder(tmp_path / "run")
    run.path.mkdir()
    run.config_file.touch()
    run.metrics_file.write_text("garbage\n")
    (temporary := tmp_path / ("t" * 90)).mkdir()
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-c", IN_TERMINAL, *DRL, "train", *ENDLESS, f"--run_dir={run.path}"],
        stderr=terminal,
        env=os.environ | {"TMPDIR": str(temporary), "TERM": "xterm"},
    )
    shown = bytearray()

    def read_screen():
        if select.select([screen], [], [], 0.1)[0]:
            shown.extend(os.read(screen, 65536))

    try:
        wait_until(
            lambda: b"steps/s" in shown and rows_with_updates(run.path), process, read_screen
        )
    finally:
        os.close(terminal)
        os.close(screen)

    assert process.wait(120) == 128 + signal.SIGHUP
    steps = checkpoint.read(find_checkpoint(run.path)).counters.steps
    assert steps == run.last_row()["global_step"]
    assert list((run.path / "replay").rglob("*.safetensors"))
    assert (run.path / "damaged.jsonl").read_text() == "garbage\n"
    [part] = read_back(run.path)
    assert part["rows"][-1]["global_step"] == steps
    assert list(temporary.glob("ray/session_*/logs/raylet.out"))


@pytest.mark.slow
@on_linux
def test_a_run_outlasts_its_pipe_leaves_the_proxy_to_wandb_and_dies_whole(tmp_path, closed_pipe):
    account = {
        "WANDB_MODE": "online",
        "WANDB_BASE_URL": "http://wandb.invalid",
        "WANDB_API_KEY": "0" * 40,
        "NETRC": str(tmp_path / "netrc"),
    }
    run = tmp_path / "run"
    with subreaper(), refusing_proxy() as (proxies, requests):
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        process = psutil.Popen(
            [*DRL, "train", *ENDLESS, "--eval.period_steps=1000", f"--run_dir={run}"],
            stdout=closed_pipe,
            stderr=closed_pipe,
            env=inherited | proxies | account,
        )
        try:
            wait_until(lambda: requests and rows_with_updates(run) >= 3, process)
            family = process.children(recursive=True)
            tracking = [each for each in family if "wandb" in str(each.as_dict(["cmdline"]))]
        finally:
            process.kill()
        left = survivors([each for each in family if each not in tracking], seconds=5)
        survivors(tracking, seconds=0)  # it would stay to write its last rows

    assert len(family) > len(tracking) + 4 and left == []
    assert [line for line in requests if "wandb.invalid" not in line] == []


@pytest.mark.slow
@on_linux
def test_a_sweep_saves_on_a_hangup_and_takes_its_runs_along_when_killed(tmp_path, closed_pipe):
    command = [*DRL, "sweep", *ENDLESS, f"--run_dir={tmp_path}", "--wandb.mode=disabled", "--json"]
    run = tmp_path / "CartPole-v1,seed=0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=closed_pipe) as process:
        try:
            wait_until(lambda: rows_with_updates(run), process)
        finally:
            process.send_signal(signal.SIGHUP)
        [trial] = json.load(process.stdout)["trials"]
    assert (process.returncode, trial["status"]) == (128 + signal.SIGHUP, "stopped")
    assert checkpoint.latest_record(run).counters.steps == RunFolder(run).last_row()["global_step"]

    rows = rows_with_updates(run)
    with subreaper():
        process = psutil.Popen(command, stdout=closed_pipe, stderr=closed_pipe)
        try:
            wait_until(lambda: rows_with_updates(run) > rows, process)
            family = process.children(recursive=True)
            assert any("train" in str(each.as_dict(["cmdline"])) for each in family)
        finally:
            process.kill()
        assert survivors(family, seconds=5) == []
