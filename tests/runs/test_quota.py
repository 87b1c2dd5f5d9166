"""Checkpoints and replay on a disk with little to spare."""

import errno

import numpy as np

from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.runs import checkpoint, files, saved_replay
from distributed_rl.runs.checkpoint import Counters
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.storage import Snapshot, Storage
from tests.runs.test_saved_replay import CAPACITY, PICTURES, SLOTS, Run


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_room_for_one_replay_is_enough_after_a_long_spell_of_a_full_disk(tmp_path, monkeypatch):
    replay = {"capacity": CAPACITY * SLOTS, "segment_steps": SLOTS, "min_steps": 0}
    storage = Storage(tmp_path, load(Config, [{"replay": replay}]), PICTURES, ["pong"])
    run, write, quota = Run(tmp_path), checkpoint.write_arrays, np.inf
    run.saved = storage.replay

    def write_within_quota(path, arrays):
        if bytes_in(tmp_path) + sum(array.nbytes for array in arrays.values()) > quota:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, arrays)

    def errors_of_saving(times):
        for _ in range(times):
            run.play(2)
            storage.hold_replay(list(run.ring))
            yield storage.keep(Snapshot(1, {"w": np.ones(1)}), Counters(run.next_number))[1]
            for old in checkpoint.all_in(tmp_path)[:-2]:
                files.remove(old)

    monkeypatch.setattr(saved_replay, "PIECE_BYTES", 2000)
    monkeypatch.setattr(checkpoint, "write_arrays", write_within_quota)
    assert not any(list(errors_of_saving(15)))
    enough, quota = 1.4 * bytes_in(tmp_path), 0
    assert all(list(errors_of_saving(15)))
    quota = enough
    assert not any(list(errors_of_saving(5)))
    numbers = list(run.ring)
    run.reopen()
    run.check(numbers)


def test_a_checkpoint_that_a_kill_cut_short_is_deleted(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 0")
    (cut_short := tmp_path / "checkpoints" / ".step-7.partial").mkdir(parents=True)
    with RunFolder(tmp_path).lock():
        assert not cut_short.exists()
