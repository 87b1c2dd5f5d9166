"""Event files, as TensorBoard's own reader finds them."""

import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from distributed_rl import InputError, load_replay, train
from distributed_rl.runs.event_file import EventFile
from distributed_rl.runs.folder import RunFolder
from tests.faults import full_disk


def points(path, tag):
    """All that the files hold, without the reader's own removal of doubled steps."""
    files = sorted((path / "tensorboard").iterdir())
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    return [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == tag]


def log(folder, events, *steps):
    for step in steps:
        folder.append(row := {"global_step": step, "updates": step // 2})
        events.log(row)


def test_a_resume_switches_it_on_and_gets_the_earlier_rows_too(tmp_path, local_ray):
    settings = {"games": "CartPole-v1", "wandb.mode": "disabled", "log_period_seconds": 0.01}
    train("debug", settings, run_dir=tmp_path, total_steps=600)
    assert not (tmp_path / "tensorboard").exists()
    train(run_dir=tmp_path, tensorboard=True)  # it has finished, and so only writes the events
    assert points(tmp_path, "frames")[-1] == (600, 600)
    RunFolder(tmp_path).append({"global_step": 700, "frames": -1})  # as a crash leaves one
    train(run_dir=tmp_path, tensorboard=True, total_steps=1200)

    reader = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    rows = RunFolder(tmp_path).rows()
    tags = {tag for row in rows for tag in row} - {"global_step"}
    assert set(reader.Tags()["scalars"]) == tags and "losses/td_loss" in tags
    for tag in tags:
        logged = [row for row in rows if tag in row]
        assert [each.step for each in reader.Scalars(tag)] == [r["global_step"] for r in logged]
        assert [each.value for each in reader.Scalars(tag)] == pytest.approx(
            [r[tag] for r in logged]
        )
    assert sum(len(batch.reward) for batch in load_replay(tmp_path)) == 1200


def test_steps_that_are_played_again_appear_once(tmp_path):
    folder = RunFolder(tmp_path)
    log(folder, EventFile(folder), 10, 20, 30)
    watching = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    folder.rewind(10)
    log(folder, EventFile(folder), 16, 26)
    assert points(tmp_path, "updates") == [(10, 5), (16, 8), (26, 13)]
    assert [each.step for each in watching.Reload().Scalars("updates")] == [10, 16, 26]


def test_scores_are_at_the_step_of_their_checkpoint(tmp_path):
    events = EventFile(RunFolder(tmp_path))
    for step in 10, 20:
        events.log({"global_step": 25, "updates": 3, "eval/step": step, "eval/capped": -step})
    assert points(tmp_path, "eval/capped") == [(10, -10), (20, -20)]
    assert points(tmp_path, "updates") == [(25, 3)]


def test_rows_wait_while_the_disk_is_full(tmp_path, caplog, plain_logging):
    folder = RunFolder(tmp_path)
    with full_disk(100):  # within a record
        events = EventFile(folder)
        log(folder, events, 2, 4, 6)
    log(folder, events, 8)
    assert points(tmp_path, "updates") == [(2, 1), (4, 2), (6, 3), (8, 4)]
    assert caplog.text.count("without TensorBoard") == 1


def test_a_missing_extra_is_named_before_the_run_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=r"pip install 'distributed-rl\[tensorboard\]'"):
        train(games="CartPole-v1", run_dir=tmp_path / "run", tensorboard=True)
    assert not (tmp_path / "run").exists()
