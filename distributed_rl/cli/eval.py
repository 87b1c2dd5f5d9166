"""`drl eval`"""

import argparse
import json
from collections.abc import Iterable, Sequence
from typing import Any

from distributed_rl.cli.flags import add_settings, given_settings
from distributed_rl.config.env import EnvConfig
from distributed_rl.config.evaluation import EvalConfig

WIDEST = 200  # a narrow terminal should wrap lines, not drop digits
MEASURES = {"median": "median", "iqm": "IQM", "mean": "mean", "optimality_gap": "optimality gap"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "drl eval CHECKPOINT [CHECKPOINT ...] [--setting=value ...]"
    parser.add_argument(
        "checkpoints",
        nargs="+",
        metavar="CHECKPOINT",
        help="A checkpoint, a run folder or a W&B artifact. Several are seeds of one experiment.",
    )
    parser.add_argument(
        "--all",
        action="store_true",
        dest="all_checkpoints",
        default=argparse.SUPPRESS,
        help="Short for --all_checkpoints=true.",
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, EvalConfig)


def run(arguments: argparse.Namespace) -> None:
    from distributed_rl.evaluation.run import evaluate

    document = evaluate(arguments.checkpoints, **given_settings(arguments, EvalConfig))
    if arguments.json:
        print(json.dumps(document))
        return
    runs = 1 if "history" in document else len(document["checkpoints"])
    for result in document.get("history", [document]):
        print(f"Step {result['step']:,}" + (f", {runs} runs" if runs > 1 else ""))
        _print_games(result["games"])
        _print_aggregates(result["aggregate"])
    print(describe_protocol(document["protocol"]))
    print(f"Brackets are 95% intervals over {'runs' if runs > 1 else 'episodes'}.")


def _print_games(games: dict[str, Any]) -> None:
    rows = [
        [
            game,
            "held out" if each["held_out"] else "seen",
            estimate(each["mean"], each["interval"]),
            estimate(each["random"] and each["random"]["mean"]),
            estimate(each["human_normalized"], style=".3f"),
            f"{each['capped']}/{len(each['returns'])}",
        ]
        for game, each in games.items()
    ]
    print_table(["game", "", "score", "random", "human-normalised", "capped"], rows)


def _print_aggregates(groups: dict[str, Any]) -> None:
    rows = [
        [group.replace("_", " "), str(each["games"])]
        + [estimate(**each[name], style=".3f") for name in MEASURES]
        for group, each in groups.items()
        if group != "all" or len(groups) > 2
    ]
    if groups and groups["all"]["games"] * groups["all"]["runs"] > 1:
        print_table(["human-normalised", "games", *MEASURES.values()], rows)


def estimate(value: float | None, interval: list[float] | None = None, style: str = ",.1f") -> str:
    if value is None:
        return "-"
    return f"{value:{style}}" + (
        f" [{interval[0]:{style}}, {interval[1]:{style}}]" if interval else ""
    )


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(headers[0], *(Column(name, justify="right") for name in headers[1:]), box=None)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, width=WIDEST).print(table, "")


def describe_protocol(protocol: dict[str, Any]) -> str:
    text = f"{protocol['episodes']} episodes a game, ε {protocol['epsilon']:g}, raw scores"
    if "frame_skip" in protocol:
        text += (
            f"; {EnvConfig(**{key: protocol[key] for key in EnvConfig.model_fields}).describe()}"
        )
        if protocol["max_frames"] != (standard := EnvConfig().max_frames):
            text += f". The human and random references had a cap of {standard:,} frames"
    return f"{text}."
