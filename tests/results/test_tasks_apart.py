"""Figures that do not belong together are not shown together."""

import pytest
import scipy.stats

from distributed_rl import report
from distributed_rl.config.env import EnvConfig
from distributed_rl.results import statistics
from distributed_rl.results.records import EpisodeRecord, Series, freeze
from distributed_rl.results.score_tables import by_game
from distributed_rl.results.summary import Score, compare
from tests.made_up import Page, scored_run

GAME = "FrozenLake-v1"


def test_other_arguments_get_a_row_of_their_own_and_no_probability_of_improvement(tmp_path):
    scored_run(tmp_path / "runs/a", {GAME: [1, 2]})
    scored_run(tmp_path / "runs/b", {GAME: [7, 8]}, env={"kwargs": {"is_slippery": False}})
    report(tmp_path / "runs", out=tmp_path / "report.html")
    tables = Page(tmp_path / "report.html").tables
    assert [[cell.split(" [")[0] for cell in row] for row in tables["games-seen"][1:]] == [
        [GAME, "1.50", "–"],
        [f"{GAME} (env.kwargs={{'is_slippery': False}})", "–", "7.50"],
    ]
    assert "improvement-seen" not in tables


@pytest.mark.parametrize(("cap", "shown"), [(100, 3), (200, None)])
def test_random_play_is_shown_only_beside_its_own_protocol(tmp_path, cap, shown):
    def score(label, cap, random):
        protocol = EnvConfig(max_frames=cap).atari_protocol() | {"epsilon": 0}
        series = Series(1, "", "pong", False, freeze(protocol), 0)
        return [Score(label, tmp_path / label, series, episodes, random)]

    episodes = [EpisodeRecord(3, 9, False, 1)]
    comparison = compare({"a": score("a", 100, episodes), "b": score("b", cap, ())})
    (table,) = by_game(comparison["experiments"])
    assert table.rows[0][table.header.index("Random")].value == shown


@pytest.mark.parametrize("successes", [0, 3, 5])
def test_a_success_rate_over_episodes_has_wilsons_interval(successes):
    expected = scipy.stats.binomtest(successes, 5).proportion_ci(method="wilson")
    outcomes = [1] * successes + [0] * (5 - successes)
    assert statistics.rate_interval(outcomes, True) == pytest.approx(list(expected))


def test_a_success_rate_over_seeds_stays_between_0_and_1():
    assert statistics.rate_interval([0.27, 0.8], False) == [0, 1]
    close = [0.5, 0.52, 0.54]
    assert statistics.rate_interval(close, False) == statistics.mean_interval(close)
