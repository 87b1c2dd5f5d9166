import logging
import time

import pytest

from distributed_rl.config.training import Config
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.tracking import Tracker
from tests.faults import full_disk


@pytest.mark.slow
def test_every_row_reaches_wandb_after_spells_of_a_full_disk(
    tmp_path, read_back, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("distributed_rl"), "propagate", True)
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

    parts = read_back(path)
    assert [row["global_step"] for row in parts[-1]["rows"]] == [1, 2, 3, 4, 5, 6]
    assert caplog.text.count("without W&B") == 2 and "has stopped" not in caplog.text
