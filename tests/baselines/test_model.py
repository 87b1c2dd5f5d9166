"""A table stands in for an environment only where it is the whole of it."""

import collections

import gymnasium
import pytest
from pytest import approx

from distributed_rl.errors import InputError


@pytest.mark.parametrize(
    ("env", "kwargs", "reason"),
    [
        ("doubled_lake-v0", "{}", "TransformReward"),
        ("Taxi-v4", '{"fickle_passenger": true}', "fickle"),
        ("OwnStepLake-v0", "{}", "dynamics=table"),
        ("CartPole-v1", "{}", "no transition table"),
    ],
)
def test_a_partial_table_is_left_alone_and_the_reason_given(trial_setup, env, kwargs, reason):
    made = trial_setup("q_learning", env=env, env_kwargs=kwargs)
    assert made.live and made.exact is None and reason in made.obstacle
    with pytest.raises(InputError, match=reason):
        trial_setup("value_iteration", env=env, env_kwargs=kwargs)


def test_a_reward_wrapper_shows_in_the_results(figures):
    result = figures("q_learning", env="doubled_lake-v0", seeds=1)["q_learning"]
    assert result["greedy_return"] == 2
    assert result["optimal_return"] is None


def test_a_table_that_is_vouched_for_is_used_but_spot_checked(trial_setup):
    assert not trial_setup("sarsa", env="OwnStepLake-v0", dynamics="table").live
    with pytest.raises(InputError, match="P lacks a step"):
        trial_setup("sarsa", env="OwnStepLake-v0", dynamics="table", env_kwargs='{"toll": 1}')
    with pytest.raises(InputError, match="TransformReward"):
        trial_setup("sarsa", env="doubled_lake-v0", dynamics="table")


def test_a_faulty_table_is_refused(trial_setup):
    with pytest.raises(InputError, match="do not sum to 1"):
        trial_setup("sarsa", env="random_mdp-v0", env_kwargs='{"total": 0.9}')


@pytest.mark.parametrize("env", ["FrozenLake-v1", "RandomWalk-v0", "Blackjack-v1"])
def test_table_and_live_play_both_reach_the_exact_values(figures, env):
    settings = {"env": env, "gamma": 1, "alpha": 1, "alpha_decay": 1, "episodes": 5000, "seeds": 1}
    for dynamics in ("table", "live"):
        result = figures("first_visit_mc", dynamics=dynamics, **settings)["first_visit_mc"]
        # Returns vary by at most 1, so this is over three standard errors.
        assert result["start_value"] == approx(result["true_start_value"], abs=0.045)


@pytest.mark.parametrize(("sab", "natural"), [(True, False), (False, True), (False, False)])
def test_a_natural_pays_what_gymnasium_pays(trial_setup, sab, natural):
    env = gymnasium.make("Blackjack-v1", sab=sab, natural=natural).unwrapped
    env.reset(seed=0)
    rewards = collections.Counter()
    for _ in range(3000):
        env.player, env.dealer = [1, 10], [6, int(min(env.np_random.integers(1, 14), 10))]
        rewards[env.step(0)[1]] += 1 / 3000
    kwargs = f'{{"sab": {int(sab)}, "natural": {int(natural)}}}'
    model = trial_setup("value_iteration", env="Blackjack-v1", env_kwargs=kwargs).exact.model
    mean = sum(reward * share for reward, share in rewards.items())
    assert model.rewards[model.states - 10 + 5, 0] == approx(mean, abs=0.03)
