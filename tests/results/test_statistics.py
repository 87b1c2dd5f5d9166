import numpy as np
import pytest
import scipy.stats

from benchmarks.interval_coverage import coverage
from distributed_rl import evaluate
from distributed_rl.results import statistics
from tests.made_up import scored_run
from tests.results.published import WITHOUT_ANNEALING, WITHOUT_RESETS

# What rliable 1.2.0 gives for the published scores: IQM, median, mean and optimality gap, and the
# IQM's interval from 20,000 draws.
RLIABLE = [
    ([0.5073523, 0.62679242, 0.78791968, 0.49561587], [0.38752614, 0.6468105]),
    ([1.22588827, 0.48406613, 2.92486415, 0.46115185], [1.08578859, 1.45335311]),
]


def test_published_scores_give_what_rliable_gives(tmp_path):
    for n_step, published in enumerate([WITHOUT_RESETS, WITHOUT_ANNEALING], 1):
        for game, scores in published.items():
            for seed, score in enumerate(scores):
                settings = {"seed": seed, "learner.n_step": n_step}
                scored_run(tmp_path / f"{n_step},{game},{seed}", {game: [score]}, **settings)
    document = evaluate(tmp_path, episodes=1, random=False)

    for ours, (values, interval) in zip(document["experiments"].values(), RLIABLE, strict=True):
        total = ours["aggregate"]["seen"]
        assert [total[name]["value"] for name in statistics.MEASURES] == pytest.approx(values)
        assert total["iqm"]["interval"] == pytest.approx(interval, abs=0.01)
    (pair,) = document["improvement"]
    assert (pair["experiment"], pair["over"]) == ("learner.n_step=2", "learner.n_step=1")
    assert pair["value"] == pytest.approx(0.64)
    assert pair["interval"] == pytest.approx([0.574, 0.712], abs=0.01)


def test_the_profile_of_published_scores_is_rliables():
    runs = [
        {game: statistics.human_normalized(game, score)}
        for game, scores in WITHOUT_RESETS.items()
        for score in scores
    ]
    theirs = [[0.58, 0.46, 0.3, 0.14], [0.54, 0.38, 0.24, 0.06], [0.6, 0.54, 0.38, 0.22]]
    ours = statistics.profile(runs, np.array([0.25, 0.5, 1, 2]))
    assert ours == pytest.approx(np.array(theirs), abs=0.021)  # one run in 50


@pytest.mark.parametrize("seeds", [1, 2, 3, 5, 10])
@pytest.mark.parametrize(("games", "shared"), [(1, False), (5, False), (5, True)])
def test_intervals_cover_what_they_claim(games, shared, seeds, monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 300)
    monkeypatch.setattr("benchmarks.interval_coverage.POPULATION", 5000)
    assert min(coverage(games, seeds, 100, shared).values()) >= 0.85


def test_the_median_of_many_noisy_games_is_covered_though_it_is_biased(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 100)
    assert coverage(57, 5, 40)["median"] >= 0.85


def test_two_seeds_of_one_game_give_the_aggregate_the_games_own_interval():
    scores = [0.035, 0.090]
    expected = scipy.stats.ttest_1samp(scores, 0).confidence_interval()
    assert statistics.mean_interval(scores) == pytest.approx(list(expected))
    found = statistics.aggregate([{"pong": score} for score in scores])
    assert found["iqm"]["interval"] == pytest.approx(list(expected), abs=0.01)


def test_a_run_on_several_games_counts_once():
    one, same = ([dict.fromkeys(games, s) for s in (0.1, 0.2, 0.4)] for games in ("a", "abcd"))
    expected = statistics.aggregate(one)["mean"]["interval"]
    assert statistics.aggregate(same)["mean"]["interval"] == pytest.approx(expected)


def test_scores_that_show_no_spread_have_no_interval():
    assert statistics.mean_interval([3.0]) is statistics.mean_interval([3.0, 3.0]) is None
    for runs in [{"a": 1.0}, {"a": 2.0}, {"b": 1.0}], [{"a": 0.3}] * 3:
        assert statistics.aggregate(runs)["iqm"]["interval"] is None


def test_three_wins_in_three_are_not_called_certain():
    found = statistics.improvement([{"a": s} for s in (4, 5, 6)], [{"a": s} for s in (1, 2, 3)])
    expected = scipy.stats.binomtest(3, 3).proportion_ci(method="wilson")
    assert (found["value"], found["interval"]) == (1, pytest.approx(list(expected)))


def test_normalised_scores_run_from_random_to_human():
    assert statistics.human_normalized("pong", np.array([-20.7, 14.6])) == pytest.approx([0, 1])
    assert statistics.human_normalized("pong:mode=0", 14.6) == pytest.approx(1)
    assert statistics.human_normalized("pong:mode=1", 14.6) is None
    assert statistics.human_normalized("CartPole-v1", 500) is None
