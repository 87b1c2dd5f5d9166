"""`watch`: films one episode, the first that `evaluate` plays with the same seed."""

import contextlib
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import gymnasium
from PIL.Image import Image

from distributed_rl.config.evaluation import MAX_GIF_SECONDS, WatchConfig
from distributed_rl.config.loading import load
from distributed_rl.envs.gym import GymGame
from distributed_rl.envs.spec import Game, open_game
from distributed_rl.errors import InputError
from distributed_rl.evaluation import video
from distributed_rl.evaluation.play import Player, Rules, episode_seeds
from distributed_rl.evaluation.policy import Greedy
from distributed_rl.evaluation.selection import is_held_out, select_game
from distributed_rl.results import publishing
from distributed_rl.runs import checkpoint as checkpoints
from distributed_rl.runs import files
from distributed_rl.runs.lookup import find_checkpoint, run_of

ATARI_FRAMES_PER_SECOND = 60
WRITERS = {".mp4": video.write_mp4, ".gif": video.write_gif}


def watch(checkpoint: str | Path, **settings: Any) -> dict[str, Any]:
    """Does what `drl watch` does. Returns the video's path, and the score where it ends."""
    config = load(WatchConfig, [settings])
    source = find_checkpoint(checkpoint)
    saved = checkpoints.read(source)
    run = run_of(source)
    protocol = config.env.applied_to(saved.config.env)
    game = select_game(config.game or saved.config.games[0], saved, protocol)
    name = re.sub(r"[^\w-]+", "_", f"{game}-step-{saved.counters.steps}-seed-{config.seed}")
    path = Path(config.video or run / "videos" / f"{name}.mp4").expanduser().absolute()
    if path.suffix.lower() not in WRITERS or path.is_dir():
        raise InputError(f"video={path}: name an .mp4 or a .gif file")
    if path.suffix.lower() == ".gif" and config.max_seconds > MAX_GIF_SECONDS:
        raise InputError(f"a GIF is built in memory, so its limit is {MAX_GIF_SECONDS} seconds")

    rules = Rules(protocol, saved.spec, config.epsilon)
    seed = episode_seeds(config.seed, 1)[0]
    held_out = is_held_out(game, protocol, saved)
    greedy = Greedy(saved)
    try:
        with (
            contextlib.closing(env := _open(game, rules, seed)),
            files.atomic(path) as scratch,
        ):
            scratch.touch()  # fails now, not after the episode
            player = Player(env, seed, rules)
            rate = _rate(env, rules)
            heading = f"{game} (held out)" if held_out else game
            images = _film(player, greedy, heading, round(config.max_seconds * rate))
            WRITERS[path.suffix.lower()](scratch, images, rate)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    except gymnasium.error.DependencyNotInstalled as error:
        raise InputError(f"cannot draw {game}: {error}") from None

    document = {"video": str(path), "game": game, "held_out": held_out}
    document |= {"score": player.score, "steps": player.steps, "ended": bool(player.outcome)}
    document |= {"step": saved.counters.steps, "protocol": rules.describe() | {"seed": config.seed}}
    publishing.track(run, saved, config, videos=[path])
    return document


def _open(game: str, rules: Rules, seed: int) -> Game:
    with contextlib.closing(open_game(game, rules.protocol, rules.spec, seed)) as plain:
        if isinstance(plain, GymGame) and "rgb_array" not in plain.env.metadata["render_modes"]:
            raise InputError(f"cannot draw {game}: it has no rgb_array render mode")
    return open_game(game, rules.protocol, rules.spec, seed, filming=True)


def _rate(env: Game, rules: Rules) -> Fraction:
    """Steps a second, in real time."""
    if isinstance(env, GymGame):
        return Fraction(env.env.metadata.get("render_fps") or 30).limit_denominator(1000)
    return Fraction(ATARI_FRAMES_PER_SECOND, rules.protocol.frame_skip)


def _film(player: Player, greedy: Greedy, heading: str, max_steps: int) -> Iterator[Image]:
    """Each image shows a state, its Q-values, and the action that was then made."""
    env = player.env
    while not player.outcome and player.steps < max(max_steps, 1):
        screen = env.image()
        status = f"score {player.score:g}    step {player.steps:,}"
        legal = env.legal
        q = greedy(player.observation[None], legal[None], [player.history])[0]
        player.step(q)
        q_values = {name: float(q[output]) for output, name in env.names.items() if legal[output]}
        yield video.draw(screen, heading, status, q_values, env.names[player.action])
