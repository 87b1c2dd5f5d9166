"""Replay on disk, against a dictionary of all that was ever appended."""

import collections
import itertools

import numpy as np
import pytest

from distributed_rl.envs.spec import Spec
from distributed_rl.replay.packing import pack, unpack
from distributed_rl.replay.segments import SegmentWriter
from distributed_rl.runs import saved_replay
from distributed_rl.runs.saved_replay import SavedReplay
from tests.faults import full_disk

PICTURES, VECTORS = Spec((1, 8, 8), 2, 3, atari=False), Spec((5,), 1, 3, atari=False)
SLOTS, CAPACITY = 4, 64


class Run:
    """Plays at random into a `SavedReplay`, as the driver does."""

    def __init__(self, path, spec=PICTURES, seed=0):
        self.path, self.spec, self.rng = path, spec, np.random.default_rng(seed)
        self.truth, self.steps, self.recorded = {}, itertools.count(1), {}
        self.writer = SegmentWriter(spec, np.ones((3, 3), bool), SLOTS, 2, 0.9)
        self.reopen()

    def reopen(self):
        """As after a kill: nothing that was only in memory is left."""
        self.saved = SavedReplay(self.path, self.spec, CAPACITY)
        numbers, self.next_number = self.saved.open(10**9)
        self.ring = collections.deque(numbers, CAPACITY)

    def play(self, rollouts=1):
        for _ in range(rollouts):
            while not self.writer.full:
                ended = self.rng.random(3) < 0.1
                frame = self.rng.integers(256, size=(3, *self.spec.frame_shape))
                facts = {"mask": self.rng.random((3, 3)) < 0.5, "speed": self.rng.random((3, 2))}
                self.writer.observe(frame, self.rng.random(3), ended, ended, **facts)
                self.writer.act(self.rng.integers(3, size=3), self.rng.random((3, 3)))
            segments = self.writer.cut()
            segments.facts["memory"] = self.rng.random((3, 7))  # one for each segment
            numbers = range(self.next_number, self.next_number + 3)
            self.next_number += 3
            self.ring.extend(numbers)
            self.truth |= {number: segments.take([row]) for row, number in enumerate(numbers)}
            if self.rng.random() < 0.5:
                segments = segments._replace(frames=pack(segments.frames, self.spec))
            self.saved.append(segments, numbers, self.ring[0])

    def checkpoint(self, rollouts_meanwhile=0):
        numbers, step = list(self.ring), next(self.steps)
        self.saved.hold(numbers)
        self.play(rollouts_meanwhile)
        changed = np.array([number for number in numbers if self.rng.random() < 0.5], int)
        priorities = self.rng.random((len(changed), SLOTS), np.float32)
        self.saved.record(step, [(changed, priorities)])
        self.saved.tidy(step)
        for number, row in zip(changed, priorities, strict=True):
            self.truth[number] = self.truth[number]._replace(priority=row[None])
        self.recorded = numbers

    def check(self, numbers):
        segments, found = self.saved.read(numbers)
        assert found.tolist() == list(numbers)
        segments = segments._replace(frames=unpack(segments.frames, self.spec))
        for row, number in enumerate(numbers):
            ours, truth = segments.take([row]), self.truth[number]
            np.testing.assert_equal(ours.columns() | ours.facts, truth.columns() | truth.facts)

    def disk_bytes(self):
        return sum(file.stat().st_size for file in self.path.glob("replay/pieces/*"))


@pytest.mark.parametrize("seed", range(12))
def test_what_is_read_is_what_was_played_through_checkpoints_and_kills(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(saved_replay, "PIECE_BYTES", [1, 8000, 10**9][seed % 3])
    run = Run(tmp_path, [PICTURES, VECTORS][seed % 2], seed)
    for _ in range(12):
        run.play(run.rng.integers(1, 30))
        run.check(list(run.ring)[run.rng.integers(2) :: 2])  # as for a replaced shard
        if run.rng.random() < 0.6:
            run.checkpoint(rollouts_meanwhile=run.rng.integers(8))
        if run.recorded and run.rng.random() < 0.4:
            run.reopen()
            assert list(run.ring) == run.recorded
            run.check(run.recorded)


def test_the_disk_holds_about_one_replay_and_at_most_two(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_replay, "PIECE_BYTES", 1)
    run = Run(tmp_path)
    run.play(CAPACITY // 3)
    run.checkpoint()
    one = run.disk_bytes()
    run.play(10 * CAPACITY // 3)
    assert run.disk_bytes() < 2.2 * one
    run.checkpoint()
    assert run.disk_bytes() < 1.1 * one
    assert sorted(path.name for path in (tmp_path / "replay").iterdir()) == ["pieces", "step-2"]


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_replay, "PIECE_BYTES", 1)
    run = Run(tmp_path)
    run.play(10)
    run.checkpoint()
    with full_disk():
        run.play(15)
        with pytest.raises(OSError):
            run.checkpoint()
    assert SavedReplay(tmp_path, PICTURES, CAPACITY).open(1).numbers == run.recorded
    run.checkpoint()
    run.reopen()
    run.check(range(75 - CAPACITY, 75))


def test_a_damaged_piece_is_named_and_costs_only_its_own_segments(tmp_path, caplog):
    run = Run(tmp_path)
    run.play(10)
    run.checkpoint()
    (piece := tmp_path / "replay/pieces/3-5.safetensors").write_bytes(b"")
    run.reopen()
    assert run.saved.read(range(30)).numbers.tolist() == [0, 1, 2, *range(6, 30)]
    assert f"{piece} is damaged" in caplog.text


@pytest.mark.parametrize("text", ["", '{"format_version": 2, "pieces": [["../x", 1, ""]]}'])
def test_a_damaged_record_is_named(tmp_path, caplog, text):
    run = Run(tmp_path)
    run.play()
    run.checkpoint()
    (tmp_path / "replay/step-1/replay.json").write_text(text)
    run.reopen()
    assert not run.ring and "Cannot use the replay in" in caplog.text
