"""Run folders as each format version wrote them. None is regenerated: each must still open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from distributed_rl import load_policy, report, train
from distributed_rl.replay.packing import unpack
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.saved_replay import SavedReplay

STORED = Path(__file__).parent / "stored"
STEPS = 80  # in each


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def run(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name)


def read_replay(run):
    record = checkpoint.latest_record(run)
    saved = SavedReplay(run, record.spec, 1000)
    segments = saved.read(saved.open(record.counters.steps).numbers).segments
    return segments._replace(frames=unpack(segments.frames, record.spec))


def test_its_policy_gives_the_q_values_that_it_gave_then(run):
    sides = checkpoint.latest_record(run).spec.frame_shape[1:]
    observation = np.random.default_rng(0).integers(0, 256, (4, *sides), np.uint8)
    expected = json.loads((run / "expected_q_values.json").read_text())
    assert load_policy(run).q_values(observation) == pytest.approx(expected, abs=1e-4)


def test_its_replay_holds_the_pictures_that_were_played(run):
    segments = read_replay(run)
    assert segments.steps == STEPS
    assert bool(segments.facts) == (not run.name.startswith("version-1"))
    if run.name == "version-1":  # a square of 12 × 12
        assert set((segments.frames[:, 3:] == 255).sum((2, 3, 4)).flat) == {12 * 12}
    else:  # Pong's court
        assert set(np.median(segments.frames[:, 4:], axis=(2, 3, 4)).flat) == {87}


def test_it_resumes_with_all_its_replay_and_is_reported(run, local_ray, tmp_path):
    rows, replay = RunFolder(run).rows(), read_replay(shutil.copytree(run, tmp_path / "copy"))
    result = train({"eval.period_steps": None}, run_dir=run, total_steps=160)
    assert result.updates == (160 - 16) // 16
    assert RunFolder(run).rows()[: len(rows)] == rows
    assert RunFolder(run).last_row()["replay/size"] == 160

    first = read_replay(run).take(slice(len(replay.priority)))
    for name, column in replay.columns().items():
        assert name == "priority" or np.array_equal(getattr(first, name), column), name
    assert sorted(path.name for path in (run / "replay").iterdir()) == ["pieces", "step-160"]
    game = checkpoint.latest_record(run).config.games[0].rpartition(":")[2]
    assert game in report(run, out=tmp_path / "report.html").read_text()
