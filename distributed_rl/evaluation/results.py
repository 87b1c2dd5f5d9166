"""The result document, and its files. docs/evaluation.md describes the format."""

import csv
import hashlib
import io
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distributed_rl.config.evaluation import PlayConfig
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.evaluation import statistics
from distributed_rl.evaluation.checkpoints import is_held_out
from distributed_rl.evaluation.play import Episode, Outcome
from distributed_rl.games import canonical
from distributed_rl.runs import files, tracking
from distributed_rl.runs.checkpoint import Checkpoint

Document = dict[str, Any]
Outcomes = Mapping[Episode, Outcome]

logger = logging.getLogger(__name__)


def summarise(
    saved: Sequence[Checkpoint],
    outcomes: Sequence[Outcomes],
    random: Outcomes | None,
    games: Sequence[str],
    seeds: Sequence[int],
) -> Document:
    """Each game's figures and the aggregates, for checkpoints that are seeds of one experiment."""

    def scores(game: str, policies: Sequence[Outcomes]) -> Document:
        return _scores(game, [[each[Episode(game, seed)] for seed in seeds] for each in policies])

    by_game = {
        game: {
            "held_out": is_held_out(game, saved),
            **scores(game, outcomes),
            "random": scores(game, [random]) if random else None,
        }
        for game in games
    }
    # Canonical, so that a game's default mode does not count beside the game.
    rated = {canonical(g): by_game[g] for g in games if by_game[g]["human_normalized"] is not None}
    groups = {
        "all": list(rated),
        "seen": [game for game in rated if not rated[game]["held_out"]],
        "held_out": [game for game in rated if rated[game]["held_out"]],
    }
    aggregates = {}
    for group, members in groups.items():
        if members:
            raw = {game: np.reshape(rated[game]["returns"], (len(saved), -1)) for game in members}
            normalized = [statistics.human_normalized(game, raw[game]) for game in members]
            aggregates[group] = statistics.aggregate(np.stack(normalized, axis=1))
    step = max(each.counters.steps for each in saved)
    return {"step": step, "games": by_game, "aggregate": aggregates}


def _scores(game: str, runs: list[list[Outcome]]) -> Document:
    returns, lengths, capped = np.moveaxis(np.array(runs, float), -1, 0)  # each [runs, episodes]
    mean, run_means = float(returns.mean()), returns.mean(1)
    return {
        "mean": mean,
        "interval": statistics.mean_interval(run_means if len(runs) > 1 else returns[0]),
        "human_normalized": statistics.human_normalized(game, mean),
        "capped": int(capped.sum()),
        "run_means": run_means.tolist(),
        "returns": returns.ravel().tolist(),
        "lengths": lengths.ravel().astype(int).tolist(),
    }


def to_csv(document: Document) -> str:
    """A row for each game, then one for each aggregate; for each checkpoint, if there are many."""
    rows: list[Document] = []
    for result in document.get("history", [document]):
        for game, each in result["games"].items():
            rows.append(
                {"step": result["step"], "game": game, "held_out": each["held_out"]}
                | game_cells(each)
                | {"random": (each["random"] or {}).get("mean")}
            )
        for group, each in result["aggregate"].items():
            rows += [
                {"step": result["step"], "game": f"({group})"} | _estimate(name, **each[name])
                for name in statistics.MEASURES
            ]
    return write_csv([row | document["protocol"] for row in rows])


def game_cells(scores: Document) -> Document:
    return (
        _estimate("mean", scores["mean"], scores["interval"])
        | {key: scores[key] for key in ("human_normalized", "capped")}
        | {"runs": len(scores["run_means"])}
    )


def _estimate(measure: str, value: float, interval: list[float] | None) -> Document:
    low, high = interval or (None, None)
    return {"measure": measure, "value": value, "low": low, "high": high}


def write_csv(rows: Sequence[Document]) -> str:
    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: as_text(cell) for key, cell in row.items()} for row in rows)
    return text.getvalue()


def keep(document: Document, run: Path) -> Path | None:
    """Writes eval/NAME.json and .csv. Only the same evaluation gets the same name again."""
    asked = [document[key] for key in ("checkpoints", "protocol", "games")]
    digest = hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:8]
    path = run / "eval" / f"step-{document['step']}-{digest}.json"
    try:
        files.write_text(path.with_suffix(".csv"), to_csv(document))
        files.write_text(path, json.dumps(document))
    except OSError as error:
        logger.warning("The result is not kept in %s: %s.", path.parent, error.strerror)
        return None
    return path


def track(
    document: Document, run: Path, saved: Checkpoint, asked: PlayConfig, videos: Sequence[Path] = ()
) -> None:
    """Adds the result to the run's W&B group."""
    changes = {"wandb": asked.wandb.model_dump(exclude_none=True)}
    tracking.log_evaluation(run, load(Config, [saved.config, changes]), document, videos)
