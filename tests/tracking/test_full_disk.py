import os
import subprocess
import sys
import time

import pytest

from distributed_rl.config.training import Config
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.tracking import Tracker
from distributed_rl.runs.wandb_writer import RESUMES_OFFLINE
from tests.faults import full_disk


def synced_steps(path, server):
    parts = path.glob("wandb/offline-run-*")
    subprocess.run([sys.executable, "-m", "wandb", "sync", *parts], check=True)
    [rows] = server.histories.values()
    return [row["global_step"] for row in rows]


@pytest.mark.slow
def test_every_row_reaches_wandb_after_spells_of_a_full_disk(
    tmp_path, caplog, plain_logging, request
):
    (path := tmp_path / "run").mkdir()
    with Tracker(RunFolder(path), Config(), [], "train") as tracker:
        with full_disk():  # before the client has started
            tracker.log({"global_step": 1})
            tracker.log({"global_step": 2})
        tracker.log({"global_step": 3})
        while not (path / "wandb" / "logged_step").exists():
            time.sleep(0.1)
        with full_disk():
            tracker.log({"global_step": 4})
            tracker.log({"global_step": 5})
        tracker.log({"global_step": 6})

    assert caplog.text.count("without W&B") == 2 and "has stopped" not in caplog.text
    assert synced_steps(path, request.getfixturevalue("server")) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
@pytest.mark.skipif(not RESUMES_OFFLINE, reason="the last part replaces the others")
def test_a_part_that_ends_within_a_record_does_not_block_the_sync(tmp_path, request):
    (path := tmp_path / "run").mkdir()
    with Tracker(RunFolder(path), Config(), [], "train") as tracker:
        for step in range(200):
            tracker.log({"global_step": step, "padding": "x" * 100})
    [part] = path.glob("wandb/offline-run-*/*.wandb")
    os.truncate(part, 70_000)  # in the third block
    with Tracker(RunFolder(path), Config(), [], "train") as tracker:
        tracker.log({"global_step": 200})

    *kept, last = synced_steps(path, request.getfixturevalue("server"))
    assert len(kept) > 100 and kept == list(range(len(kept))) and last == 200
