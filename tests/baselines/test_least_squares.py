import numpy as np
import pytest
from pytest import approx

WALK = {"env": "RandomWalk1000-v0", "gamma": 0.95, "episodes": 20, "replay.ridge": 1e-9}


def solve(trial, monte_carlo):
    """The textbook's matrices, built a step at a time from what the trial played."""
    steps = int(trial.run().curve["steps"][-1])
    features = trial.setup.matrix @ np.eye(trial.setup.features.count)
    left, right, outcome = 0, 0, 0
    for step in trial.agent.log[:steps][::-1]:
        here, there = features[step["row"]], features[step["next_row"]]
        outcome = step["reward"] + step["discount"] * outcome
        left += np.outer(here, here if monte_carlo else here - step["discount"] * there)
        right += here * (outcome if monte_carlo else step["reward"])
    return np.linalg.solve(left, right)


@pytest.mark.parametrize("features", ["aggregation", "fourier"])
@pytest.mark.parametrize("name", ["lsmc", "lstd"])
def test_least_squares_matches_the_normal_equations(trial, name, features):
    learner = trial(name, features=features, **WALK)
    expected = solve(learner, name == "lsmc")
    assert learner.agent.weights[:, 0] == approx(expected, abs=1e-7)


@pytest.mark.parametrize("features", ["aggregation", "fourier"])
@pytest.mark.parametrize("name", ["replay_mc", "replay_td"])
def test_replayed_sgd_converges_to_the_least_squares_solution(trial, name, features):
    settings = {"alpha": 1, "alpha_decay": 0.55, "replay.samples_per_step": 3000, "tiles": 4}
    learner = trial(name, features=features, **WALK | settings)
    expected = solve(learner, name == "replay_mc")
    assert np.abs(expected).max() > 0.15
    assert learner.agent.weights[:, 0] == approx(expected, abs=0.025)


def test_lspi_finds_the_optimal_values_on_the_cliff(figures):
    result = figures("lspi", seeds=1, episodes=200)["lspi"]
    assert result["greedy_return"] == -13
    assert result["value_error"] < 0.01


def test_a_full_memory_keeps_each_continuous_state_with_its_own_step(trial):
    settings = {"env": "CartPole-v1", "features": "fourier", "fourier_order": 1, "episodes": 30}
    small, large = (trial("lstd", **settings, **{"replay.capacity": size}) for size in (50, 5000))
    steps = int(small.run().curve["steps"][-1])
    large.run()
    kept = np.arange(steps - 50, steps)
    for key in ("row", "next_row"):
        rows = small.agent.log[key][kept % 50], large.agent.log[key][kept]
        np.testing.assert_array_equal(small.agent.amounts[rows[0]], large.agent.amounts[rows[1]])
