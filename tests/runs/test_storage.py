import json
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder
from distributed_rl.training.resume import latest_whole_checkpoint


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
    saved = checkpoint.read(checkpoint.find(tmp_path))
    assert (saved.counters.steps, saved.config, saved.spec.frame_shape) == (10, configure(), (4,))
    assert (saved.network["weight"] == 10).all() and saved.network["count"].shape == ()


def test_a_full_disk_leaves_the_last_checkpoint_whole(save, tmp_path):
    save(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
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
    assert checkpoint.find(tmp_path).name == "step-1"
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
