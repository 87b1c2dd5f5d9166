"""`transfer`: does a checkpoint help on games that it never saw?

On each game: random play, the checkpoint as it is, the checkpoint fine-tuned, and a new network
trained with the same settings, seeds and budget.
"""

import dataclasses
import json
import logging
import re
from pathlib import Path
from typing import Any

from distributed_rl.config import fitting, loading
from distributed_rl.config.evaluation import TransferConfig
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe
from distributed_rl.errors import InputError, Stopped
from distributed_rl.evaluation.evaluate import evaluate
from distributed_rl.evaluation.selection import is_held_out, select_games
from distributed_rl.results import publishing
from distributed_rl.results.summary import Document
from distributed_rl.runs import checkpoint as checkpoints
from distributed_rl.runs import files
from distributed_rl.runs.checkpoint import Checkpoint
from distributed_rl.runs.lookup import find_checkpoint, run_of
from distributed_rl.runs.run_config import MAY_CHANGE, config_of_run
from distributed_rl.training.train import train

DEFAULT_STEPS = 100_000
TRAINED = ("fine_tuned", "scratch")

logger = logging.getLogger(__name__)


def transfer(
    checkpoint: str | Path,
    *sources: loading.Source,
    progress: bool | None = None,
    **settings: Any,
) -> Document:
    """Does what `drl transfer` does, and returns the document that its `--json` prints.

    `sources` are presets, files or dictionaries of training settings, for both kinds of run.
    """
    config = loading.load(TransferConfig, [settings])
    source = find_checkpoint(checkpoint)
    saved = checkpoints.read(source)
    protocol = config.env.applied_to(saved.config.env)
    games = select_games(config.games, saved, protocol)
    seen = [game for game in games if not is_held_out(game, protocol, saved)]
    if seen:
        raise InputError(f"{', '.join(seen)} is not held out: the checkpoint trained on it")
    # Other arguments are the task to learn, and not just a way of scoring.
    task = saved.config.env.model_copy(update=protocol.arguments)
    saved = dataclasses.replace(saved, config=saved.config.model_copy(update={"env": task}))
    recipe = _recipe(saved, loading.stack(Config, sources), config)
    steps = recipe["total_steps"]
    default = run_of(source) / "transfer" / f"step-{saved.counters.steps}-budget-{steps}"
    folder = Path(config.run_dir or default).expanduser().absolute()
    runs = {
        (game, kind): _runs(saved, recipe, game, folder, source, kind, config.seeds)
        for game in games
        for kind in TRAINED
    }

    scoring = config.model_dump(exclude={"games", "total_steps", "seeds", "run_dir"})
    zero_shot = evaluate(source, games=games, **scoring)
    by_game = {
        game: {"random": each.pop("random"), "zero_shot": each}
        for game, each in zero_shot["games"].items()
    }
    for number, ((game, kind), seeds) in enumerate(runs.items(), 1):
        logger.info("%d of %d: %s, %s.", number, len(runs), game, kind.replace("_", "-"))
        trained = [_train(run, progress, "checkpoint.save_replay" in recipe) for run in seeds]
        by_game[game][kind] = evaluate(trained, games=game, random=False, **scoring)["games"][game]
        del by_game[game][kind]["random"]

    document = {
        "checkpoint": zero_shot["checkpoints"][0],
        "run_dir": str(folder),
        "total_steps": steps,
        "seeds": config.seeds,
        "protocol": zero_shot["protocol"],
        "games": by_game,
    }
    rows = [
        {"game": game, "policy": kind} | publishing.game_cells(each) | document["protocol"]
        for game, kinds in by_game.items()
        for kind, each in kinds.items()
    ]
    files.write_text(folder / "transfer.json", json.dumps(document))
    publishing.write_csv(folder / "transfer.csv", rows)
    return document


def _recipe(saved: Checkpoint, given: dict[str, Any], config: TransferConfig) -> dict[str, Any]:
    """The checkpoint's agent, sized to this machine, with its schedule fitted to the budget."""
    budget = {"total_steps": config.total_steps or given.get("total_steps", DEFAULT_STEPS)}
    steps = fitting.unfitted(budget).total_steps
    agent = saved.config.model_dump(include={"env", "network", "learner", "replay", "wandb"})
    inherited = {key: v for key, v in loading.flatten(agent).items() if key not in MAY_CHANGE}
    schedule = fitting.schedules(steps) | {
        "replay.capacity": min(max(2 * steps, 10_000), Config().replay.capacity),
        "eval.period_steps": None,
    }
    flags = loading.flatten(config.model_dump(include={"address", "wandb"}, exclude_none=True))
    # Nothing else may end a run, or the two kinds would not have had the same budget.
    fixed = {"total_steps": steps, "max_minutes": None, "stop_at_return": None, "mirror": None}
    return inherited | schedule | given | flags | fixed


def _runs(
    saved: Checkpoint,
    recipe: dict[str, Any],
    game: str,
    folder: Path,
    source: Path,
    kind: str,
    seeds: int,
) -> list[Config]:
    """Checked before any is started."""
    home = folder / re.sub(r"[^\w-]+", "_", game)
    own: dict[str, Any] = {
        "games": game,
        "held_out": [],
        "init_from": source if kind == "fine_tuned" else None,
    }
    runs = [
        config_of_run([recipe, own, {"seed": seed, "run_dir": home / f"{kind}-seed-{seed}"}])
        for seed in range(seeds)
    ]
    if (runs[0].env, runs[0].network) != (saved.config.env, saved.config.network):
        raise InputError("transfer keeps the checkpoint's env.* and network.* settings")
    spec = describe([game], runs[0].env, saved.spec)
    if spec != saved.spec:
        raise InputError(f"cannot fine-tune on {game}: it has {spec}, not {saved.spec}")
    return runs


def _train(run: Config, progress: bool | None, keeps_replay: bool) -> Path:
    result = train(run, progress=progress)
    if result.stopped_by != "total_steps":
        logger.info("Stopped by %s. The same command resumes.", result.stopped_by)
        raise Stopped(result.stopped_by)
    if result.steps != run.total_steps:
        raise InputError(f"{result.run_dir} is past this budget, at step {result.steps:,}")
    if not keeps_replay:
        files.remove(result.run_dir / "replay")  # only a resume needed it
    return result.run_dir
