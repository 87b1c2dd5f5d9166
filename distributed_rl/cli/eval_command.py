"""`drl eval`"""

import argparse
import json

from distributed_rl.cli.flags import add_settings, given_settings
from distributed_rl.config.evaluation import EvalConfig
from distributed_rl.config.loading import load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "drl eval CHECKPOINT [CHECKPOINT ...] [--setting=value ...]"
    parser.add_argument(
        "checkpoints",
        nargs="+",
        metavar="CHECKPOINT",
        help="A checkpoint, a run folder, a folder of runs such as a sweep's, or a W&B artifact.",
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
    from distributed_rl.evaluation.evaluate import as_document, compare_checkpoints
    from distributed_rl.results import score_tables

    config = load(EvalConfig, [given_settings(arguments, EvalConfig)])
    comparison = compare_checkpoints(arguments.checkpoints, config)
    if arguments.json:
        print(json.dumps(as_document(comparison)))
        return
    summaries = comparison["experiments"]
    shown = [
        score_tables.by_step(k, each["history"])
        for k, each in summaries.items()
        if "history" in each
    ]
    shown += [
        score_tables.overview(summaries),
        *score_tables.by_game(summaries),
        *score_tables.info(summaries),
    ]
    shown += score_tables.aggregates(summaries)
    for table in *shown, *score_tables.improvement(comparison["improvement"]):
        table.show()
    print(*score_tables.notes(summaries), sep="\n")
