"""Sends a summary on: to files in the run folder, and to W&B."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from distributed_rl.config.evaluation import PlayConfig
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.results.statistics import MEASURES
from distributed_rl.results.summary import SUCCESS, Document
from distributed_rl.runs import checkpoint, files, tracking
from distributed_rl.runs.folder import Row
from distributed_rl.tables import Table, to_csv

logger = logging.getLogger(__name__)


def keep(document: Document, run: Path) -> None:
    """Writes eval/NAME.json and .csv. Only the same evaluation gets the same name again."""
    asked = [document[key] for key in ("checkpoints", "protocol", "games")]
    digest = hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:8]
    path = run / "eval" / f"step-{document['step']}-{digest}.json"
    rows = _csv_rows(document)
    try:
        write_csv(path.with_suffix(".csv"), [row | document["protocol"] for row in rows])
        files.write_text(path, json.dumps(document))
    except OSError as error:
        logger.warning("The result is not kept in %s: %s.", path.parent, error.strerror)


def _csv_rows(document: Document) -> list[Document]:
    rows = []
    for result in document.get("history", [document]):
        for game, each in result["games"].items():
            place = {"step": each["step"], "game": game, "held_out": each["held_out"]}
            random = each["random"]["mean"] if each["random"] else None
            rows.append(place | game_cells(each) | {"random": random})
            for key, mean in each.get("info", {}).items():
                rows.append(place | _estimate(f"info/{key}", mean, each["info_intervals"][key]))
        for group, each in result["aggregate"].items():
            place = {"step": result["step"], "game": f"({group})"}
            rows += [place | _estimate(name, **each[name]) for name in MEASURES]
    return rows


def game_cells(scores: Document) -> Document:
    rest = {key: scores[key] for key in ("human_normalized", "capped")}
    rest["runs"] = len(scores["run_means"])
    return _estimate("mean", scores["mean"], scores["interval"]) | rest


def _estimate(measure: str, value: float, interval: list[float] | None) -> Document:
    low, high = interval or (None, None)
    return {"measure": measure, "value": value, "low": low, "high": high}


def write_csv(path: Path, rows: Sequence[Document]) -> None:
    header = list(rows[0])
    files.write_text(path, to_csv([header, *([row.get(key) for key in header] for row in rows)]))


def metrics(summary: Document) -> Row:
    """A summary under the names that metrics.jsonl and W&B use."""
    played = summary["games"].values()
    row: Row = {"eval/step": summary["step"], "eval/capped": sum(each["capped"] for each in played)}
    for each in played:
        kind = "held_out" if each["held_out"] else "returns"
        row[f"eval/{kind}/{each['game']}"] = each["mean"]
    seen = [each for each in played if not each["held_out"]]
    if seen:
        row["eval/episodic_return"] = sum(each["mean"] for each in seen) / len(seen)
    infos = [each.get("info", {}) for each in seen]
    for key in sorted({key for info in infos for key in info}):
        row[f"eval/info/{key}"] = fmean(info[key] for info in infos if key in info)
    if f"eval/info/{SUCCESS}" in row:
        row["eval/success_rate"] = row[f"eval/info/{SUCCESS}"]
    if "seen" in summary["aggregate"]:
        row["eval/human_normalized"] = summary["aggregate"]["seen"]["iqm"]["value"]
    return row


def wandb_row(summary: Document, tables: Sequence[Table] = ()) -> Row:
    """The `metrics`, with the aggregates, and with each table as a list of rows under a header."""
    row = metrics(summary)
    for group, each in summary["aggregate"].items():
        row |= {f"eval/{group}_{name}": each[name]["value"] for name in MEASURES}
    row["eval/games"] = [
        ["game", "held_out", "mean", "low", "high", "human_normalized", "episodes"]
    ]
    for each in summary["games"].values():
        figures = [each["mean"], *(each["interval"] or (None, None)), each["human_normalized"]]
        row["eval/games"].append([each["game"], each["held_out"], *figures, len(each["returns"])])
    return row | {f"eval/{table.name}": table.values() for table in tables}


def track(
    run: Path,
    saved: checkpoint.Checkpoint,
    asked: PlayConfig,
    rows: Sequence[Row] = (),
    videos: Sequence[Path] = (),
    name: str | None = None,
) -> None:
    """Adds a W&B run to the training run's group."""
    config = load(Config, [saved.config, {"wandb": asked.wandb.model_dump(exclude_none=True)}])
    tracking.log_evaluation(run, config, rows, videos, name)
