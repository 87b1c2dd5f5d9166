"""A sweep that 0.1.0 trained and evaluated. It pooled both agents on both games, and gave 10."""

import shutil
from pathlib import Path

import pytest

from distributed_rl import evaluate, ray_session, report
from distributed_rl.evaluation import plan
from distributed_rl.reporting import reading
from tests.made_up import Page

LEFT, RIGHT = "tests.toy_envs:Left-v0", "tests.toy_envs:Right-v0"


@pytest.fixture
def sweep(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored" / "sweep-0.1.0", tmp_path / "moved")


def test_the_report_gives_each_agents_true_score(sweep, tmp_path):
    page = Page(report(sweep, out=tmp_path / "r.html"))

    assert page.tables["games-seen"][1:] == [[LEFT, "20.0", "11.7"], [RIGHT, "20.0", "8.33"]]
    assert [row[:2] for row in page.tables["games-held_out"][1:]] == [
        [RIGHT, "0.000"],
        [LEFT, "0.000"],
    ]
    assert {row[3] for row in page.tables["experiments"][1:]} == {"1"}  # seeds


def test_its_episodes_are_not_played_again_and_its_files_stay(sweep, monkeypatch):
    before = {file: file.read_bytes() for file in sweep.rglob("*") if file.is_file()}
    monkeypatch.setattr(ray_session, "connect", lambda *_: pytest.fail("it played again"))
    monkeypatch.setattr(plan, "fingerprint", lambda *_: "")  # as for games that pip installed
    games = evaluate(sweep, episodes=3, epsilon=0)["games"]

    assert {game: each["returns"] for game, each in games.items()} == {
        LEFT: [20] * 3,
        RIGHT: [20] * 3,
    }
    assert all(file.read_bytes() == data for file, data in before.items())


def test_its_evaluations_during_training_are_still_drawn(sweep):
    runs, _ = reading.read_all([sweep])
    recorded, every = reading.read_scores(runs, dict.fromkeys(runs, ""))

    logged = [(s.series.game, s.series.step, round(s.mean)) for s in every if s not in recorded]
    assert logged == [(LEFT, 1098, 20), (RIGHT, 1098, 20)]


def test_a_run_that_cannot_be_told_from_the_others_gets_none_of_their_scores(sweep, tmp_path):
    (right,) = sweep.glob("*Right*")
    page = Page(report(right.rename(tmp_path / "renamed"), out=tmp_path / "r.html"))

    assert "games-seen" not in page.tables
