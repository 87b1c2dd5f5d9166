import ale_py
import gymnasium
import numpy as np
import pytest

from distributed_rl import games
from distributed_rl.config.env import EnvConfig
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.atari import AtariVector
from distributed_rl.envs.single import AtariGame
from distributed_rl.envs.spec import describe, open_vector_env
from distributed_rl.errors import InputError
from distributed_rl.evaluation.play import Episode, Rules, episode_seeds, play
from distributed_rl.evaluation.selection import select_games
from distributed_rl.runs import checkpoint
from distributed_rl.runs.lookup import find_checkpoint

gymnasium.register_envs(ale_py)


def test_sets_and_modes_are_written_out():
    assert len(games.expand(["atari57", "atari5"])) == 57
    assert set(games.expand(["atari57"])) < set(games.expand(["all"]))
    assert games.expand(["Pong:mode=all"]) == ["pong:mode=0", "pong:mode=1"]
    assert games.expand(["ALE/Freeway-v5:difficulty=1", "mode=2", "MsPacman"]) == [
        "freeway:mode=2:difficulty=1",
        "ms_pacman",
    ]


def test_the_default_mode_is_the_game_itself():
    assert games.canonical("freeway:mode=0:difficulty=0") == "freeway"
    assert games.canonical("centipede:mode=22") == "centipede"
    assert games.canonical("centipede:mode=86") == "centipede:mode=86"


def test_the_multi_game_preset_splits_the_57_games():
    config = load(Config, ["multi_game"])
    assert config.held_out == ["alien", "ms_pacman", "pong", "space_invaders", "star_gunner"]
    assert sorted(config.games + config.held_out) == sorted(games.references())


@pytest.mark.parametrize(
    ("game", "options", "grey"),
    [("Seaquest", {}, True), ("Freeway", {"mode": 3, "difficulty": 1}, False)],
)
def test_a_game_shows_the_frames_of_gymnasiums_wrappers(game, options, grey):
    name = ":".join([game, *(f"{key}={value}" for key, value in options.items())])
    ours = AtariGame(name, EnvConfig(noop_max=30, grayscale=grey), seed=2**32 - 5)
    theirs = gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make(f"ALE/{game}-v5", frameskip=1, **options),
        grayscale_obs=grey,
        grayscale_newaxis=True,
    )
    assert np.array_equal(np.moveaxis(ours.reset(), 0, -1), theirs.reset(seed=2**32 - 5)[0])
    for action in np.random.default_rng(0).integers(len(ours.names), size=200):
        frame, reward, *_ = ours.step(list(ours.names)[action])
        observation, expected, *_ = theirs.step(action)
        assert np.array_equal(np.moveaxis(frame, 0, -1), observation)
        assert reward == expected


def test_evaluation_sees_the_frames_that_training_saw():
    protocol = EnvConfig(sticky_actions=0)
    single, batch = AtariGame("qbert", protocol, 0), AtariVector("qbert", protocol, np.zeros(1), 1)
    assert np.array_equal(single.legal, batch.legal)
    assert np.array_equal(single.reset(), batch.recv().frame[0])
    for move in np.random.default_rng(0).choice(list(single.names), 200):
        batch.send(np.array([move]))
        assert np.array_equal(single.step(move)[0], batch.recv().frame[0])


def test_a_mode_can_be_trained_on_through_lost_lives_and_resets():
    protocol, game = EnvConfig(), "breakout:mode=4"
    batch = open_vector_env(game, protocol, describe([game], protocol), np.array([0]))
    lost, ends = 0, 0
    while ends < 2:
        tick = batch.recv()
        lost, ends = lost + tick.life_lost.sum(), ends + tick.terminated.sum()
        batch.send(np.array([1]))
    assert lost == 10


def test_every_playable_game_runs_an_episode():
    protocol = EnvConfig(max_frames=40, full_action_space=True)
    episodes = [Episode(game, 0) for game in games.playable()]
    outcomes = dict(play(episodes, Rules(protocol, describe(["pong"], protocol), 1), None))
    assert len(outcomes) > 100
    assert all(outcomes[each].capped and 1 <= outcomes[each].steps <= 10 for each in episodes)


def test_random_play_scores_as_published():
    protocol = EnvConfig(sticky_actions=0, noop_max=30)
    episodes = [Episode("asterix", seed) for seed in episode_seeds(0, 12)]
    outcomes = dict(play(episodes, Rules(protocol, describe(["pong"], protocol), 1), None))
    scores = [each.score for each in outcomes.values()]
    error = np.std(scores, ddof=1) * np.sqrt(1 / 12 + 1 / 30)  # the published mean is of 30
    assert abs(np.mean(scores) - 210) < 3 * error


def test_modes_that_the_emulator_ends_at_once_are_left_out_of_evaluation(make_run):
    modes = games.expand(["demon_attack:mode=all"])

    def ends_at_once(game):
        emulator = AtariGame(game, EnvConfig(), seed=0)
        emulator.reset()
        return emulator.step(0)[2]

    assert list(map(games.is_broken, modes)) == list(map(ends_at_once, modes))
    saved = checkpoint.read(find_checkpoint(make_run(games="demon_attack")))
    assert select_games(modes, saved) == ["demon_attack:mode=1"]
    with pytest.raises(InputError, match="ends every episode"):
        select_games(["demon_attack:mode=5:difficulty=1"], saved)
