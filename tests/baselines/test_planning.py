"""Dynamic programming against answers that were worked out independently."""

import numpy as np
import pytest
from pytest import approx

from distributed_rl.errors import InputError


@pytest.mark.parametrize(
    ("env", "limit", "optimum"),
    [
        ("CliffWalking-v1", None, -13),
        ("Blackjack-v1", None, -0.043113),
        ("FrozenLake-v1", None, 0.744190),
        ("FrozenLake-v1", 1_000_000, 14 / 17),
        ("FrozenLake8x8-v1", None, 0.913220),
        ("Taxi-v4", None, 7.93),
    ],
)
def test_the_optimum_is_undiscounted_and_within_the_time_limit(figures, env, limit, optimum):
    result = figures("value_iteration", env=env, max_episode_steps=limit)["value_iteration"]
    assert result["optimal_return"] == approx(optimum, abs=1e-6)


@pytest.mark.parametrize(
    ("env", "gamma", "value"),
    [
        ("FrozenLake-v1", 0.99, 0.542026),
        ("FrozenLake-v1", 1, 14 / 17),
        ("FrozenLake8x8-v1", 0.99, 0.414640),
        ("FrozenLake8x8-v1", 1, 1),
        ("Taxi-v4", 0.99, 6.327464),
        ("Taxi-v4", 1, 7.93),
        ("CliffWalking-v1", 1, -13),
        ("Blackjack-v1", 1, -0.043113),
    ],
)
def test_policy_and_value_iteration_find_the_optimal_values(figures, env, gamma, value):
    results = figures("policy_iteration", "value_iteration", env=env, gamma=gamma)
    for result in results.values():
        assert result["start_value"] == approx(value, abs=1e-6)
        assert result["value_error"] < 1e-8
        assert np.max(result["action_values"], axis=1) == approx(result["values"])


def test_the_random_walks_have_their_known_values(figures):
    short, long = (
        figures("policy_evaluation", env=env, gamma=1)["policy_evaluation"]["values"]
        for env in ("RandomWalk-v0", "RandomWalk1000-v0")
    )
    assert short == approx(np.arange(1, 6) / 6)
    known = {1: -0.921960, 100: -0.754177, 250: -0.472702, 750: 0.470814}
    assert {state: long[state - 1] for state in known} == approx(known, abs=1e-6)


def test_sticking_on_twenty_has_its_known_v_and_q(trial_setup, figures):
    settings = {"env": "Blackjack-v1", "policy": "stick_20", "gamma": 1}
    result = figures("policy_evaluation", **settings)["policy_evaluation"]
    made = trial_setup("policy_evaluation", **settings)
    place = made.points[made.shown].tolist().index([13, 2, 1])
    assert result["online_return"] == approx(-0.350111, abs=1e-6)
    assert result["values"][place] == approx(-0.277204, abs=1e-6)
    assert result["action_values"][place][1] == approx(-0.277204, abs=1e-6)


def test_a_policy_that_never_ends_and_gets_no_reward_is_worth_nothing(figures):
    result = figures("policy_evaluation", env="FrozenLake-v1", policy="0,0,0,1", gamma=1)
    assert result["policy_evaluation"]["start_value"] == 0
    assert result["policy_evaluation"]["online_cut_off"] == approx(1)


def test_endless_undiscounted_rewards_are_refused(figures):
    with pytest.raises(InputError, match="lower gamma"):
        figures("value_iteration", env="random_mdp-v0", gamma=1)
