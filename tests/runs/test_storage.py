import copy
import errno
import itertools
import json
import signal
import subprocess
import sys

import filelock
import numpy as np
import pytest

from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError
from distributed_rl.runs import checkpoint, files
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.lookup import find_checkpoint
from distributed_rl.training.resume import latest_whole_checkpoint
from tests.faults import full_disk

pytestmark = pytest.mark.usefixtures("plain_logging")

REPLACE_AND_DIE = """
import itertools, os, pathlib, sys
from distributed_rl.runs import files

calls = itertools.count()
def die(event, _):
    if event.startswith(("os.", "open")) and next(calls) == int(sys.argv[2]):
        os._exit(9)

sys.addaudithook(die)
with files.atomic(pathlib.Path(sys.argv[1])) as scratch:
    scratch.mkdir()
    for name in "checkpoint.json", "weights":
        (scratch / name).write_text("new")
"""


@pytest.fixture
def save(configure, tmp_path):
    def save(step):
        arrays = {"weight": np.full((100, 100), step, np.float32).T, "count": np.array(1.0)}
        spec, counters = Spec((4,), 1, 2, False), checkpoint.Counters(step)
        saved = checkpoint.Checkpoint(configure(), spec, counters, ["pong"], arrays, arrays)
        checkpoint.write(path := checkpoint.path_for(tmp_path, step), saved)
        return path

    return save


def test_a_run_folder_means_its_latest_checkpoint(save, tmp_path, configure):
    save(9), save(10)
    saved = checkpoint.read(find_checkpoint(tmp_path))
    assert (saved.counters.steps, saved.config, saved.spec.frame_shape) == (10, configure(), (4,))
    assert (saved.network["weight"] == 10).all() and saved.network["count"].shape == ()


def test_a_full_disk_leaves_the_last_checkpoint_whole(save, tmp_path):
    save(1)
    with full_disk(30_000), pytest.raises(OSError, match="too large"):
        save(2)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-1"]


def test_a_kill_during_a_write_leaves_no_half_checkpoint(save, tmp_path):
    save(1)
    script = (
        "import os, pathlib, sys; from distributed_rl.runs import files\n"
        "with files.atomic(pathlib.Path(sys.argv[1])) as scratch:\n"
        "    scratch.mkdir(); (scratch / 'checkpoint.json').write_text('{')\n"
        "    os.kill(os.getpid(), 9)"
    )
    killed = subprocess.run([sys.executable, "-c", script, checkpoint.path_for(tmp_path, 2)])
    assert killed.returncode == -signal.SIGKILL
    assert find_checkpoint(tmp_path).name == "step-1"
    assert checkpoint.read(save(2)).counters.steps == 2


@pytest.mark.parametrize(
    "name", ["network.safetensors", "training_state.safetensors", "checkpoint.json"]
)
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(
    save, tmp_path, caplog, name, damage
):
    save(1)
    file = save(2) / name
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) if damage == "flip" else data[:100])
    if damage == "delete":
        file.unlink()
    assert latest_whole_checkpoint(RunFolder(tmp_path)).counters.steps == 1
    assert f"{file} is damaged" in caplog.text
    assert (tmp_path / "checkpoints" / "damaged-step-2").is_dir()


def test_a_run_with_only_damaged_checkpoints_is_not_started_over(save, tmp_path):
    (save(1) / "network.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="no earlier checkpoint is whole"):
        latest_whole_checkpoint(RunFolder(tmp_path))


def test_a_checkpoint_from_a_later_release_is_refused_not_set_aside(save, tmp_path):
    save(1)
    (save(2) / "checkpoint.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="upgrade"):
        latest_whole_checkpoint(RunFolder(tmp_path))


def test_two_writers_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path).lock(), pytest.raises(InputError, match="another process"):
        RunFolder(tmp_path).lock().__enter__()


def test_a_folder_of_other_things_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(InputError, match="not empty"), RunFolder(tmp_path).lock():
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_rewind_keeps_one_history_and_loses_no_row(tmp_path):
    folder = RunFolder(tmp_path)
    for step in 1, 2, 3:
        folder.append({"global_step": step})
    with folder.metrics_file.open("a") as file:
        file.write('{"global_st')
    assert len(folder.rows()) == 3
    folder.rewind(2)
    folder.append({"global_step": 4})
    assert [row["global_step"] for row in folder.rows()] == [1, 2, 4]
    assert json.loads((tmp_path / "abandoned.jsonl").read_text()) == {"global_step": 3}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["best", "checkpoints/step-5"])
def test_a_kill_at_any_call_of_a_replacement_leaves_the_old_folder_or_the_new(tmp_path, name):
    found = []
    for call in itertools.count():
        run = tmp_path / str(call)
        (run / name).mkdir(parents=True)
        for file in "checkpoint.json", "weights":
            (run / name / file).write_text("old")
        status = subprocess.call([sys.executable, "-c", REPLACE_AND_DIE, run / name, str(call)])

        path = find_checkpoint(run / name if name == "best" else run)
        assert path == run / name
        [content] = {(path / file).read_text() for file in ("checkpoint.json", "weights")}
        found.append(content)
        with files.atomic(path) as scratch:
            scratch.mkdir()
        assert list(path.parent.iterdir()) == [path]
        if status == 0:
            break
        assert status == 9
    assert found == ["old"] * found.count("old") + ["new"] * found.count("new")
    assert found.count("old") > 2 and found.count("new") > 2


def places_in(value, place=()):
    """The keys that lead to each part of a JSON document, with that part."""
    if place:
        yield place, value
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places_in(part, (*place, key))


def test_a_wrong_type_anywhere_in_a_record_is_damage(save):
    path = save(2)
    whole = json.loads((path / "checkpoint.json").read_text())
    whole["counters"] |= {"restarts": {"worker": 1}, "recent_returns": [1.0]}
    for place, right in places_in(whole):
        for wrong in "7", 7, True, [[]], {"a": None}:
            is_alike = type(wrong) is type(right) or (wrong == 7 and type(right) is float)
            if is_alike or (right is None and not isinstance(wrong, list | dict)):
                continue
            part = record = copy.deepcopy(whole)
            for key in place[:-1]:
                part = part[key]
            part[place[-1]] = wrong
            (path / "checkpoint.json").write_text(json.dumps(record))
            with pytest.raises(checkpoint.DamagedError, match=r"checkpoint\.json is damaged"):
                checkpoint.read(path, training_state=True)
                pytest.fail(f"{wrong!r} passed at {place}")


@pytest.mark.parametrize("key", ["counters", "spec", "config", "sha256"])
def test_a_record_that_lost_a_part_does_not_fall_back_to_defaults(save, tmp_path, caplog, key):
    save(1)
    file = save(2) / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: {}}))

    assert latest_whole_checkpoint(RunFolder(tmp_path)).counters.steps == 1
    assert f"{file} is damaged: {key}" in caplog.text


def test_damaged_lines_are_named_and_set_aside(tmp_path, caplog):
    folder = RunFolder(tmp_path)
    damaged = [b"\0\xff", b"[1]", b'{"updates": 1}', b'{"global_step": "2"}']
    damaged += [b'{"global_step": NaN}', b'{"global_step": 2, "eval/step": []}', b'{"global_st']
    lines = [b'{"global_step": 1}', *damaged[:-1], b'{"global_step": 3}', damaged[-1]]
    folder.metrics_file.write_bytes(b"\n".join(lines))

    assert [row["global_step"] for row in folder.rows()] == [1, 3]
    folder.rewind(3)
    assert folder.metrics_file.read_text() == '{"global_step": 1}\n{"global_step": 3}\n'
    assert (tmp_path / "damaged.jsonl").read_bytes().splitlines() == damaged
    for number in 2, 3, 4, 5, 6, 7, 9:
        assert caplog.text.count(f"{folder.metrics_file}, line {number} is damaged") == 1


def steps_in(file):
    return [json.loads(line)["global_step"] for line in file.read_text().splitlines()]


def test_rows_wait_for_room_and_each_spell_gets_one_warning(tmp_path, caplog):
    folder = RunFolder(tmp_path)
    with folder.lock():
        folder.append({"global_step": 1})
        with full_disk(25):  # room for a part of the second row
            folder.append({"global_step": 2})
            folder.append({"global_step": 3})
        assert steps_in(folder.metrics_file) == [1]
        assert folder.last_row() == {"global_step": 3}
        folder.append({"global_step": 4})
        assert steps_in(folder.metrics_file) == [1, 2, 3, 4]
        with full_disk():
            folder.append({"global_step": 5})
    assert steps_in(folder.metrics_file) == [1, 2, 3, 4, 5]
    assert caplog.text.count("Cannot write") == 2


def test_a_resume_on_a_full_disk_catches_up_when_there_is_room(tmp_path, configure):
    before = RunFolder(tmp_path)
    before.write_config(configure(total_steps=30_000))
    for step in 1, 2, 3:
        before.append({"global_step": step})

    folder = RunFolder(tmp_path)
    with full_disk(), folder.lock():
        folder.write_config(configure(total_steps=40_000))
        folder.rewind(1)
        folder.append({"global_step": 2, "updates": 1})
    assert folder.rows() == [{"global_step": 1}, {"global_step": 2, "updates": 1}]
    assert "total_steps: 30000" in folder.config_file.read_text()

    folder.append({"global_step": 4})
    assert "total_steps: 40000" in folder.config_file.read_text()
    assert steps_in(folder.metrics_file) == [1, 2, 4]
    assert steps_in(tmp_path / "abandoned.jsonl") == [2, 3]


def test_a_run_begun_on_a_full_disk_is_still_known_as_one(tmp_path, configure):
    folder = RunFolder(tmp_path / "run")
    with full_disk(), folder.lock():
        folder.write_config(configure())
    assert folder.holds_run()


def test_a_folder_with_no_room_for_a_lock_file_is_still_locked(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    with RunFolder(tmp_path).lock(), pytest.raises(InputError, match="another process"):
        RunFolder(tmp_path).lock().__enter__()
