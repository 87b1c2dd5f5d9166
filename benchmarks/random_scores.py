"""Compares a random policy's scores with the published ones, under the published protocol.

python benchmarks/random_scores.py [--games=atari57] [--episodes=50] [--frame_skip=4]

The published random agent chose a move every sixth frame, so that is the default.
"""

import argparse

import numpy as np

from distributed_rl import games
from distributed_rl.config.env import EnvConfig
from distributed_rl.envs.spec import describe
from distributed_rl.evaluation.play import Episode, Rules, episode_seeds, play

GAMES = (
    "alien,amidar,asterix,berzerk,breakout,frostbite,ms_pacman,pong,qbert,seaquest,"
    "space_invaders,star_gunner"
)
PUBLISHED_EPISODES = 30  # Mnih et al. (2015): the published means have their own sampling error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", default=GAMES)
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--frame_skip", type=int, default=6)
    arguments = parser.parse_args()
    protocol = EnvConfig(sticky_actions=0, noop_max=30, frame_skip=arguments.frame_skip)
    print("| Game | Ours | Published | Difference, in standard errors |\n|---|--:|--:|--:|")
    for game in games.expand(arguments.games.split(",")):
        episodes = [Episode(game, seed) for seed in episode_seeds(0, arguments.episodes)]
        rules = Rules(protocol, describe([game], protocol), epsilon=1)
        scores = np.array([outcome.score for _, outcome in play(episodes, rules, None)])
        published = games.references()[game].random
        error = scores.std(ddof=1) * np.sqrt(1 / len(scores) + 1 / PUBLISHED_EPISODES)
        distance = (scores.mean() - published) / max(error, 1e-9)
        print(f"| {game} | {scores.mean():,.1f} | {published:,.1f} | {distance:+.1f} |", flush=True)


if __name__ == "__main__":
    main()
