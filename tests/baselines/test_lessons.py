"""Each preset shows what it is there to show."""

import math

import numpy as np
from pytest import approx


def test_td_beats_monte_carlo_on_the_random_walk_with_more_bias_and_less_spread(figures):
    results = figures("random_walk")
    for alpha in (0.02, 0.05, 0.1):
        td, monte_carlo = results[f"td0 alpha={alpha}"], results[f"every_visit_mc alpha={alpha}"]
        assert td["value_error"] < monte_carlo["value_error"]
        assert td["value_spread"] < monte_carlo["value_spread"] / 2
    slow_td, slow_monte_carlo = results["td0 alpha=0.02"], results["every_visit_mc alpha=0.02"]
    assert slow_td["value_bias"] > 2 * slow_monte_carlo["value_bias"]


def test_blackjack_values_sharpen_with_the_root_of_the_episodes(figures):
    few, many = figures("blackjack_values", seeds=4).values()
    assert few["value_error"] / many["value_error"] == approx(math.sqrt(50), rel=0.3)
    assert many["start_value"] == approx(-0.350111, abs=0.003)  # five standard errors


def test_sarsa_scores_more_on_the_cliff_while_q_learning_finds_the_shortest_path(figures):
    sarsa, q_learning = figures("cliff").values()
    assert q_learning["online_return_interval"][1] < sarsa["online_return_interval"][0]
    assert q_learning["greedy_return"] == -13
    assert np.median(sarsa["per_seed"]["greedy_return"]) == -17


def test_mountain_car_takes_about_120_steps(figures):
    assert figures("mountain_car", seeds=2)["sarsa"]["online_return"] == approx(-120, abs=15)


def test_td_diverges_on_bairds_example_and_lstd_does_not(figures):
    results = figures("baird")
    assert [result["diverged_seeds"] for result in results.values()] == [10, 1, 0]
    assert results["td0"]["value_error"] is None
    assert results["lstd"]["value_error"] < 0.01


def test_bairds_example_converges_on_policy_and_on_a_table(figures):
    def td(**change):
        return figures("baird", "td0", max_episode_steps=1000, episodes=300, **change)["td0"]

    assert td()["diverged_seeds"] == 10
    assert td(behaviour="0,1")["values"][6] == approx(0, abs=0.01)
    assert td(features="table", initial_value=1)["value_error"] < 0.05


def test_expected_sweeps_on_bairds_example_reach_the_known_weights(figures):
    first, last = figures("baird", "semi_gradient_dp", episodes=[1, 1000], alpha=0.01).values()
    start = figures("baird", "semi_gradient_dp", episodes=1, alpha=1e-12)["semi_gradient_dp"]
    assert start["value_error"] == approx(5.318432, abs=1e-6)
    assert first["value_error"] > start["value_error"]
    weights = np.array(last["first_seed"]["weights"])
    assert weights[[0, 6, 7]] == approx([114.433716, 6.850030, 335.001209], abs=1e-6)
