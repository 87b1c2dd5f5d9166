import json
import logging
import re
import signal
import subprocess
import sys

import av
import numpy as np
import psutil
import pytest

from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.errors import InputError
from distributed_rl.runs import tracking
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.tracking import Tracker, log_evaluation
from distributed_rl.runs.wandb_writer import RESUMES_OFFLINE


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my run").mkdir()
    return RunFolder(tmp_path / "my run")


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("distributed_rl"), "propagate", True)
    caplog.set_level(logging.INFO, "distributed_rl")
    return caplog


def train(folder, steps, **wandb):
    """Logs as a training run does."""
    with Tracker(folder, Config(wandb=wandb), folder.rows(), "train") as tracker:
        for step in steps:
            folder.append(row := {"global_step": step, "updates": step, "losses/td_loss": 1 / step})
            tracker.log(row)


def steps_of(rows):
    return [row["global_step"] for row in rows]


def run_id(folder):
    return json.loads((folder.path / "wandb.json").read_text())["id"]


def the_writer():
    children = psutil.Process().children()  # `as_dict` passes over the zombies of other tests
    (writer,) = [p for p in children if "wandb_writer" in str(p.as_dict(["cmdline"]))]
    return writer


def test_with_no_login_a_resumed_run_is_one_offline_run_that_the_printed_command_syncs(
    folder, said, read_back, request
):
    train(folder, [1, 2, 3])
    folder.rewind(2)  # the last checkpoint was before the last row
    train(folder, [3, 4], mode="disabled")
    train(folder, [5])

    first, second = read_back(folder.path)
    assert first["run"][0]["run_id"] == second["run"][0]["run_id"] == run_id(folder)
    assert steps_of(first["rows"] * RESUMES_OFFLINE + second["rows"]) == [1, 2, 3, 4, 5]
    assert "offline (not logged in" in said.text

    server = request.getfixturevalue("server")
    command = said.messages[-1].removeprefix("To upload to W&B: ")
    subprocess.run(f"{sys.executable} -m {command}", shell=True, check=True)
    rows = server.histories[run_id(folder)]
    assert steps_of(rows) == [1, 2, 3, 4, 5]
    assert [row["_step"] for row in rows] == [0, 1, 2, 3, 4]


def test_online_a_resume_fills_in_what_the_server_lacks_and_keeps_replayed_steps(
    folder, server, api_key
):
    train(folder, [1, 2])
    train(folder, [3, 4], mode="disabled")
    train(folder, [5, 7])
    folder.rewind(5)
    train(folder, [6])

    assert steps_of(server.histories[run_id(folder)]) == [1, 2, 3, 4, 5, 7, 6]
    files = [path for path in folder.path.rglob("*") if path.is_file()]
    assert not [path for path in files if api_key.encode() in path.read_bytes()]


def test_an_unreachable_server_leaves_every_row_offline(folder, api_key, said, read_back):
    train(folder, [1, 2], mode="online")

    (part,) = read_back(folder.path)
    assert steps_of(part["rows"]) == [1, 2]
    assert re.search(r"offline \(.*127\.0\.0\.1", said.text)
    assert api_key not in said.text


def test_a_server_that_takes_nothing_does_not_hold_up_the_end(folder, server, said):
    server.takes_rows = False
    train(folder, [1], finish_timeout_seconds=0.5)

    assert "wandb sync --include-online" in said.text


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_frozen_or_dead_client_blocks_nothing(folder, said, monkeypatch, number):
    monkeypatch.setattr(tracking, "CONNECT_SECONDS", 0)
    monkeypatch.setattr(tracking, "SPARE_SECONDS", 0)
    with Tracker(folder, Config(wandb={"finish_timeout_seconds": 0.5})) as tracker:
        tracker.log({"global_step": 0})
        (writer := the_writer()).send_signal(number)
        for step in range(5000):  # far more than a pipe holds
            tracker.log({"global_step": step, "padding": "x" * 100})

    assert not writer.is_running()
    assert "W&B has stopped" in said.text


def test_a_killed_driver_loses_no_row(folder, read_back):
    script = (
        "import sys, time\n"
        "from distributed_rl.config.training import Config\n"
        "from distributed_rl.runs.tracking import RunFolder, Tracker\n"
        "Tracker(RunFolder(sys.argv[1]), Config(), [], 'train').log({'global_step': 9})\n"
        "time.sleep(0.5), print(flush=True), time.sleep(600)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, folder.path], stdout=subprocess.PIPE
    ) as driver:
        driver.stdout.readline()
        (writer,) = psutil.Process(driver.pid).children()
        driver.kill()
    while writer.is_running() and writer.status() != psutil.STATUS_ZOMBIE:
        psutil.wait_procs([writer], 0.1)

    (part,) = read_back(folder.path)
    assert steps_of(part["rows"]) == [9]
    assert part["exit"][0]["exit_code"] == 1


def test_a_call_that_raises_is_reported_and_later_rows_arrive(folder, said, read_back):
    with Tracker(folder, Config()) as tracker:
        tracker.log_checkpoint(folder.path / "missing", "final")
        for label in "sarsa", "q_learning":
            tracker.log({"algorithm": label, "episode": 10, "charts/episodic_return": -20})

    (part,) = read_back(folder.path)
    assert "W&B failed (checkpoint)" in said.text
    assert part["rows"][1]["charts/episodic_return/q_learning"] == -20
    assert part["axes"]["charts/episodic_return/sarsa"] == "episode"


def test_an_evaluation_joins_the_group_with_its_table_and_video(folder, read_back):
    video = folder.path / "pong.mp4"
    with av.open(video, "w") as container:
        stream = container.add_stream("libx264", 1, width=16, height=16)
        frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
        container.mux([*stream.encode(frame), *stream.encode()])
    rows = [{"eval/step": 8, "eval/held_out/qbert": 2, "eval/games": [["game"], ["qbert"]]}]
    train(folder, [8])
    log_evaluation(folder.path, Config(), rows, [video])

    training, evaluation = read_back(folder.path)
    ours, theirs = evaluation["run"][0], training["run"][0]
    assert (ours["run_group"], ours["job_type"]) == (theirs["run_group"], "eval")
    assert ours["run_id"] != theirs["run_id"] == run_id(folder)
    row = evaluation["rows"][0]
    assert (row["eval/step"], row["eval/held_out/qbert"]) == (8, 2)
    (table,) = evaluation["files_in"].rglob("*.table.json")
    assert json.loads(table.read_text())["data"] == [["qbert"]]
    (copy,) = evaluation["files_in"].rglob("*.mp4")
    assert copy.read_bytes() == video.read_bytes()


@pytest.mark.parametrize("how", ["setting", "environment"])
def test_disabled_leaves_no_trace(folder, monkeypatch, how):
    monkeypatch.setenv("WANDB_MODE", "disabled" if how == "environment" else "offline")
    train(folder, [1], mode="disabled" if how == "setting" else "auto")

    assert list(folder.path.iterdir()) == [folder.metrics_file]


def test_a_project_name_that_wandb_would_refuse_is_refused_at_once():
    with pytest.raises(InputError, match=r"wandb\.project"):
        load(Config, [{"wandb.project": "me/atari"}])
