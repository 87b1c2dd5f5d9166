"""Run folders as each format version wrote them. None is regenerated: each must still open."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from distributed_rl import load_policy, report, train
from distributed_rl.replay.packing import unpack
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.saved_replay import SavedReplay
from tests.toy_envs import Shelf

STORED = Path(__file__).parent / "stored"
STEPS = 80  # in each
FLATTENED = "version-1-flattened"  # a Dict as one vector, with its mask ignored


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def run(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name)


def read_replay(run):
    record = checkpoint.latest_record(run)
    saved = SavedReplay(run, record.spec, 1000)
    segments = saved.read(saved.open(record.counters.steps).numbers).segments
    return segments._replace(frames=unpack(segments.frames, record.spec))


def test_its_policy_gives_the_q_values_that_it_gave_then(run):
    policy, expected = load_policy(run), json.loads((run / "expected_q_values.json").read_text())
    if run.name == FLATTENED:
        q = [policy.q_values(Shelf.showing(turn), action_mask=[1, 1, 1]) for turn in range(3)]
        assert [policy(Shelf.showing(turn)) for turn in range(3)] == [1, 0, 0]  # now with its mask
    else:
        sides = checkpoint.latest_record(run).spec.frame_shape[1:]
        q = policy.q_values(np.random.default_rng(0).integers(0, 256, (4, *sides), np.uint8))
    np.testing.assert_allclose(q, expected, atol=1e-4)


def test_its_replay_holds_the_pictures_that_were_played(run):
    segments = read_replay(run)
    assert segments.steps == STEPS
    assert bool(segments.facts) == (not run.name.startswith("version-1"))
    if run.name == "version-1":  # a square of 12 × 12
        assert set((segments.frames[:, 3:] == 255).sum((2, 3, 4)).flat) == {12 * 12}
    elif run.name == FLATTENED:
        first = gymnasium.spaces.flatten(Shelf.observation_space, Shelf.showing(0))
        assert np.array_equal(segments.frames[0, 0], first)
    else:  # Pong's court
        assert set(np.median(segments.frames[:, 4:], axis=(2, 3, 4)).flat) == {87}


def test_it_resumes_with_all_its_replay_and_is_reported(run, local_ray, tmp_path):
    rows, replay = RunFolder(run).rows(), read_replay(shutil.copytree(run, tmp_path / "copy"))
    result = train({"eval.period_steps": None, "env.frame_stack": 4}, run_dir=run, total_steps=160)
    assert result.updates == (160 - 16) // 16
    assert RunFolder(run).rows()[: len(rows)] == rows
    assert RunFolder(run).last_row()["replay/size"] == 160

    first = read_replay(run).take(slice(len(replay.priority)))
    for name, column in replay.columns().items():
        assert name == "priority" or np.array_equal(getattr(first, name), column), name
    if run.name == FLATTENED:  # the old steps have every action, and the new ones their masks
        whole = read_replay(run)
        allowed = whole.action_mask.sum(2).min(1).tolist()
        assert allowed == [3] * len(replay.priority) + [2] * (len(allowed) - len(replay.priority))
        assert whole.reward[len(replay.priority) :].min() == 0
    assert sorted(path.name for path in (run / "replay").iterdir()) == ["pieces", "step-160"]
    game = checkpoint.latest_record(run).config.games[0].rpartition(":")[2]
    assert game in report(run, out=tmp_path / "report.html").read_text()
