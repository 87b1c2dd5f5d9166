"""Run folders that released versions wrote. They are never regenerated: each must still open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from distributed_rl import load_policy, report, train
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.packing import unpack
from distributed_rl.runs import saved_replay
from distributed_rl.runs.folder import RunFolder
from tests.toy_envs import Direction

STORED = sorted((Path(__file__).parent / "stored").iterdir())


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def run(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def test_its_policy_gives_the_q_values_that_it_gave_then(run):
    observation = np.random.default_rng(0).integers(0, 256, (4, 44, 44), np.uint8)
    expected = json.loads((run / "expected_q_values.json").read_text())
    assert load_policy(run).q_values(observation) == pytest.approx(expected, abs=1e-4)


def test_its_replay_holds_the_pictures_that_were_played(run):
    [path] = (run / "replay").iterdir()
    pieces = list(saved_replay.read(path))
    frames = unpack(pieces[-1].frames, Spec((1, *Direction.observation_space.shape), 4, 4, False))
    assert sum(piece.steps for piece in pieces) == 80
    assert set((frames[:, 3:] == 255).sum((2, 3, 4)).flat) == {12 * 12}


def test_it_resumes_with_its_replay_and_is_reported(run, local_ray, tmp_path):
    before = RunFolder(run).rows()
    result = train(run_dir=run, total_steps=160)
    assert result.updates == (160 - 16) // 16
    assert RunFolder(run).rows()[: len(before)] == before
    assert "Direction-v0" in report(run, out=tmp_path / "report.html").read_text()
