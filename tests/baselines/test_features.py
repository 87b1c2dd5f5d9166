import numpy as np
import pytest
from pytest import approx

from distributed_rl.baselines.environment import open_env
from distributed_rl.baselines.features import as_matrix


def vectors(features, points):
    return as_matrix(*features.bank(np.array(points, float)), features.count) @ np.eye(
        features.count
    )


def test_aggregation_makes_equal_groups(trial_setup):
    made = trial_setup("td0", env="RandomWalk1000-v0", features="aggregation", tiles=10)
    np.testing.assert_array_equal(made.matrix.toarray(), np.eye(10).repeat(100, axis=0))


def test_nearer_points_share_more_tiles(trial_setup):
    features = trial_setup("sarsa", env="MountainCar-v0").features
    tile = 1.8 / 8
    x = vectors(features, [[-0.51 + tile * part, 0.001] for part in (0, 0.25, 0.5, 1.01)])
    assert (x @ x[0]).tolist() == [8, 6, 4, 0]


def test_points_out_of_range_take_the_edge_tiles(trial_setup):
    features = trial_setup("sarsa", env="MountainCar-v0", low="-1,-1", high="1,1").features
    x = vectors(features, [[1, -1], [1e300, -1e300]])
    np.testing.assert_array_equal(x[0], x[1])


def test_a_grid_too_large_to_store_is_hashed(trial_setup):
    features = trial_setup("sarsa", env="Acrobot-v1", tiles=50).features
    points = np.random.default_rng(0).uniform(features.low, features.high, (200, 6))
    indices, _ = features.bank(points)
    assert 0 <= indices.min() < indices.max() < features.count < 3e6
    assert len(np.unique(indices)) > 0.99 * indices.size


def test_the_fourier_basis_is_cosines_of_whole_frequencies(trial_setup):
    settings = {"features": "fourier", "fourier_order": 1, "low": "0,0", "high": "2,4"}
    features = trial_setup("sarsa", env="MountainCar-v0", **settings).features
    assert vectors(features, [[0.5, 3]])[0] == approx(np.cos(np.pi * np.array([0, 0.75, 0.25, 1])))


@pytest.mark.parametrize("kind", ["table", "aggregation", "tiles", "fourier", "ram"])
def test_every_kind_starts_at_the_initial_value(trial_setup, kind):
    made = trial_setup("td0", env="Blackjack-v1", features=kind, initial_value=3)
    assert made.matrix @ made.features.first_weights == approx(3)


@pytest.mark.parametrize("name", ["mc_control", "sarsa", "q_learning"])
def test_linear_control_learns_cartpole_whose_velocities_are_unbounded(figures, name):
    result = figures(name, env="CartPole-v1", episodes=300, seeds=1, alpha=0.2)[name]
    assert result["greedy_return"] > 80  # random play scores 22


def test_nested_observations_and_actions_that_start_above_zero(figures):
    result = figures("q_learning", env="Guess-v0", seeds=1, eval_episodes=100)["q_learning"]
    assert result["greedy_return"] == 1


def test_an_atari_mode_reaches_the_emulator(trial_setup):
    with open_env(trial_setup("sarsa", env="freeway:mode=3").config) as env:
        assert env.unwrapped.ale.cloneState().getCurrentMode() == 3


def test_an_atari_game_is_played_through_its_ram(trial):
    learner = trial("sarsa", env="ALE/Pong-v5", episodes=1, eval_episodes=1, max_episode_steps=300)
    outcome = learner.run()
    assert (learner.setup.features.kind, learner.setup.features.active) == ("ram", 128)
    assert outcome.curve["steps"][-1] == 300
    assert -10 < outcome.curve["return_sum"][-1] < 0
    assert learner.agent.weights.min() < 0
