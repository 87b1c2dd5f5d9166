import subprocess
import sys

import numpy as np
import pytest
import scipy.stats

from distributed_rl.evaluation import statistics

SCORES = np.random.default_rng(0).lognormal(-0.5, 1, (5, 7))  # [runs, games]
SCIPY = {
    "median": lambda scores: np.median(scores.mean(0), axis=0),
    "iqm": lambda scores: scipy.stats.trim_mean(scores.reshape(-1, *scores.shape[2:]), 0.25),
    "mean": lambda scores: scores.mean((0, 1)),
    "optimality_gap": lambda scores: np.maximum(1 - scores, 0).mean((0, 1)),
}


def bootstrap(columns, statistic):
    """SciPy redraws each of several samples on its own, which is a stratified bootstrap."""

    def of_samples(*samples, axis):
        return statistic(np.moveaxis(np.array(samples), axis, 0))

    result = scipy.stats.bootstrap(list(columns), of_samples, method="percentile", rng=1)
    return list(result.confidence_interval)


@pytest.mark.parametrize("name", statistics.MEASURES)
def test_aggregates_over_runs_agree_with_scipy(name):
    ours = statistics.aggregate(SCORES)
    assert ours["resampled"] == "runs"
    assert ours[name]["value"] == pytest.approx(SCIPY[name](SCORES))
    assert ours[name]["interval"] == pytest.approx(bootstrap(SCORES.T, SCIPY[name]), rel=0.03)


def test_one_run_redraws_its_episodes():
    ours = statistics.aggregate(SCORES.T[None])
    expected = bootstrap(SCORES.T, lambda scores: SCIPY["iqm"](scores.mean(0, keepdims=True)))
    assert ours["resampled"] == "episodes"
    assert ours["iqm"]["interval"] == pytest.approx(expected, rel=0.03)


def test_one_score_a_game_has_no_interval():
    assert statistics.aggregate(SCORES[:1])["iqm"]["interval"] is None
    assert statistics.mean_interval([3.0]) is None


def test_a_means_interval_is_students():
    expected = scipy.stats.ttest_1samp(SCORES[0], 0).confidence_interval()
    assert statistics.mean_interval(SCORES[0]) == pytest.approx(list(expected))


def test_normalised_scores_run_from_random_to_human():
    assert statistics.human_normalized("pong", np.array([-20.7, 14.6])) == pytest.approx([0, 1])
    assert statistics.human_normalized("pong:mode=0", 14.6) == pytest.approx(1)
    assert statistics.human_normalized("pong:mode=1", 14.6) is None
    assert statistics.human_normalized("CartPole-v1", 500) is None


def test_statistics_need_neither_torch_nor_ray():
    code = (
        "import sys, distributed_rl.evaluation.statistics; print({'torch', 'ray'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
