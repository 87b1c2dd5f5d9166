"""The compiled rules against plain tables, sample means and known limits."""

import gymnasium
import numpy as np
import pytest
from pytest import approx

from distributed_rl.baselines import trial as trial_module

ALPHA, GAMMA, EPSILON = 0.3, 0.9, 0.2
LAKE = {
    "env": "FrozenLake-v1",
    "env_kwargs": '{"reward_schedule": [5, -3, -1]}',
    "max_episode_steps": 10_000,
    "dynamics": "live",
    "episodes": 60,
    "gamma": GAMMA,
    "alpha": ALPHA,
    "epsilon": EPSILON,
    "initial_value": 0.5,
}


@pytest.fixture
def watch(monkeypatch):
    """Runs a trial live. Gives its episodes of (s, a, r, s′, end), and the weights at each step."""

    def run(trial):
        episodes, weights, open_env = [], [], trial_module.open_env

        class Recorder(gymnasium.Wrapper):
            def reset(self, **options):
                self.state, info = super().reset(**options)
                episodes.append([])
                return self.state, info

            def step(self, action):
                weights.append(trial.agent.weights.copy())
                result = super().step(action)
                episodes[-1].append((self.state, action, result[1], result[0], result[2]))
                self.state = result[0]
                return result

        monkeypatch.setattr(trial_module, "open_env", lambda config: Recorder(open_env(config)))
        trial.run()
        return episodes, [*weights[1:], trial.agent.weights]

    return run


def returns(episode):
    rewards = [step[2] for step in episode]
    return [sum(GAMMA**k * r for k, r in enumerate(rewards[t:])) for t in range(len(rewards))]


@pytest.mark.parametrize(
    ("name", "onward"),
    [
        ("td0", lambda q, action: q[0]),
        ("sarsa", lambda q, action: q[action]),
        ("q_learning", lambda q, action: q.max()),
        ("expected_sarsa", lambda q, action: EPSILON * q.mean() + (1 - EPSILON) * q.max()),
    ],
)
def test_one_hot_td_matches_a_plain_table_update_for_update(trial, watch, name, onward):
    episodes, weights = watch(trial(name, **LAKE))
    steps = [step for episode in episodes for step in episode]
    q = np.full((16, 1 if name == "td0" else 4), 0.5)
    for time, (state, action, reward, following, end) in enumerate(steps):
        target = reward + (0 if end else GAMMA * onward(q[following], steps[time + 1][1]))
        q[state, action % q.shape[1]] += ALPHA * (target - q[state, action % q.shape[1]])
        np.testing.assert_allclose(weights[time], q, atol=1e-12)


@pytest.mark.parametrize("name", ["first_visit_mc", "every_visit_mc", "mc_control"])
def test_one_hot_monte_carlo_matches_a_plain_table_episode_for_episode(trial, watch, name):
    episodes, weights = watch(trial(name, **LAKE))
    q, time = np.full((16, 4 if name == "mc_control" else 1), 0.5), -1
    for episode in episodes:
        pairs = [(step[0], step[1] % q.shape[1]) for step in episode]
        for place, (pair, outcome) in enumerate(zip(pairs, returns(episode), strict=True)):
            if name == "every_visit_mc" or pair not in pairs[:place]:
                q[pair] += ALPHA * (outcome - q[pair])
        time += len(episode)
        np.testing.assert_allclose(weights[time], q, atol=1e-12)


def test_double_q_updates_one_table_from_the_others_value_of_its_greedy_action(trial, watch):
    episodes, weights = watch(trial("double_q_learning", **LAKE))
    steps = [step for episode in episodes for step in episode]
    before, updated = np.full((16, 2, 4), 0.5), []
    for (state, action, reward, following, end), after in zip(steps, weights, strict=True):
        after, matches = after.reshape(16, 2, 4), []
        for own in (0, 1):
            for greedy in np.flatnonzero(before[following, own] == before[following, own].max()):
                target = reward + (0 if end else GAMMA * before[following, 1 - own, greedy])
                q = before.copy()
                q[state, own, action] += ALPHA * (target - q[state, own, action])
                matches += [own] * np.allclose(q, after)
        assert matches
        before, updated = after, [*updated, matches[0]]
    assert np.mean(updated) == approx(0.5, abs=0.1)


def test_double_q_escapes_the_maximisation_bias(trial_setup):
    made = trial_setup(
        "q_learning,double_q_learning", env="noisy_trap-v0", epsilon=1, episodes=5000
    )
    single, double = (
        np.mean([trial_module.Trial(made, each, seed).run().weights[0] for seed in range(200)])
        for each in made.variants
    )
    assert single > 0.1
    assert double == approx(-0.1, abs=0.04)


def test_a_step_of_one_over_n_gives_the_sample_mean(trial, watch):
    episodes, weights = watch(trial("every_visit_mc", **LAKE | {"alpha": 1, "alpha_decay": 1}))
    states = np.array([step[0] for episode in episodes for step in episode])
    outcomes = np.concatenate([returns(episode) for episode in episodes])
    for state in set(states):
        assert weights[-1][state, 0] == approx(outcomes[states == state].mean())


@pytest.mark.parametrize(
    "name", ["sarsa", "expected_sarsa", "q_learning", "double_q_learning", "replay_q_learning"]
)
@pytest.mark.parametrize("start", [-10, 20])
def test_q_stays_within_the_bounds_of_the_rewards(trial, watch, name, start):
    settings = {"env": "random_mdp-v0", "dynamics": "live", "episodes": 5, "max_episode_steps": 200}
    _, weights = watch(trial(name, gamma=0.9, alpha=1, initial_value=start, **settings))
    assert -1 / (1 - 0.9) * (1 + 1e-12) <= np.min(weights) < np.max(weights) <= 2 / (1 - 0.9)


def test_q_learning_with_decaying_steps_converges_to_q_star(trial, figures):
    settings = {"env": "random_mdp-v0", "gamma": 0.8}
    learner = trial("q_learning", alpha=1, alpha_decay=0.8, epsilon=0.5, episodes=3000, **settings)
    errors = learner.run().curve["value_error"]
    q_star = figures("value_iteration", **settings)["value_iteration"]["action_values"]
    np.testing.assert_allclose(learner.agent.weights, q_star, atol=0.04)
    assert errors[-1] < errors[0] / 5


@pytest.mark.parametrize("name", ["td0", "sarsa", "q_learning", "replay_td", "lstd", "lspi"])
def test_a_time_limit_is_not_a_terminal_state(figures, name):
    settings = {"env": "Endless-v0", "max_episode_steps": 3, "gamma": 0.9, "alpha": 0.5, "seeds": 1}
    result = figures(name, **settings)[name]
    assert result["values"] == approx([10], abs=0.01)
    assert (result["online_return"], result["online_cut_off"]) == (3, 1)


def test_monte_carlo_bootstraps_where_an_episode_was_cut_off(figures):
    settings = {"env": "RandomWalk-v0", "gamma": 1, "max_episode_steps": 5, "alpha": 0.01}
    result = figures("every_visit_mc", episodes=20_000, **settings)["every_visit_mc"]
    assert result["values"] == approx(np.arange(1, 6) / 6, abs=0.04)


def test_ties_break_at_random(trial, watch):
    settings = {"env": "Endless-v0", "env_kwargs": '{"reward": 0}', "eval_episodes": 1}
    episodes, _ = watch(trial("q_learning", epsilon=0, episodes=1, **settings))
    assert np.mean([step[1] for step in episodes[0]]) == approx(0.5, abs=0.06)


def test_epsilon_decays_to_zero(figures):
    result = figures("q_learning", epsilon=1, epsilon_decay=1, alpha=0.5, episodes=20_000)
    assert result["q_learning"]["online_return"] == approx(-13, abs=0.2)


def test_the_cliff_has_its_known_limits(figures):
    settings = {"gamma": 1, "alpha": 1, "episodes": 50_000, "seeds": 10}
    results = figures("q_learning", "expected_sarsa", **settings)
    # 50,000 episodes count; their returns vary by 72 and 18, so these are four standard errors.
    assert results["q_learning"]["online_return"] == approx(-50.80, abs=1.3)
    assert results["expected_sarsa"]["online_return"] == approx(-20.708, abs=0.33)
    assert results["q_learning"]["greedy_return"] == -13


def test_monte_carlo_control_nears_the_blackjack_optimum(figures):
    settings = {"env": "Blackjack-v1", "gamma": 1, "alpha": 1, "alpha_decay": 1, "epsilon": 0.2}
    result = figures("mc_control", episodes=2_000_000, seeds=1, **settings)["mc_control"]
    assert -0.047 < result["greedy_return"] <= -0.043113


def test_off_policy_td_learns_the_values_of_a_policy_that_it_does_not_play(figures):
    settings = {"env": "random_mdp-v0", "gamma": 0.8, "alpha": 0.5, "alpha_decay": 0.7, "seeds": 1}
    results = figures("td0", "lstd", policy="optimal", behaviour="random", **settings)
    assert all(result["value_error"] < 0.05 for result in results.values())
