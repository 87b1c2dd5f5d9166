"""`drl baseline`"""

import argparse
import json
from collections.abc import Iterator
from statistics import median
from typing import Any

from distributed_rl.baselines.algorithms import ALGORITHMS
from distributed_rl.baselines.baseline_config import BaselineConfig, lessons, load_baseline_config
from distributed_rl.cli import flags
from distributed_rl.config.loading import to_yaml

COLUMNS = {
    "online_return": "online return",
    "greedy_return": "greedy return",
    "optimal_return": "optimum",
    "value_error": "value error",
    "value_bias": "bias",
    "value_spread": "spread",
}
NOTABLE_CUT_OFF = 0.005


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="NAME",
        help=f"algorithms ({', '.join(ALGORITHMS)}), lessons ({', '.join(lessons())}) or files",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--print_config", action="store_true", help="print the settings and stop")
    flags.add_settings(parser, BaselineConfig)


def run(arguments: argparse.Namespace) -> None:
    config = load_baseline_config(
        [*arguments.sources, flags.given_settings(arguments, BaselineConfig)]
    )
    if arguments.print_config:
        print(to_yaml(config), end="")
        return
    from distributed_rl.baselines.baseline import baseline

    document = baseline(config)
    if arguments.json:
        print(json.dumps(document))
    else:
        _print_table(document)


def _print_table(document: dict[str, Any]) -> None:
    from distributed_rl.tables import Table

    results = document["algorithms"]
    keys = [key for key in COLUMNS if any(each.get(key) is not None for each in results.values())]
    rows = [[label, *(_cell(result, key) for key in keys)] for label, result in results.items()]
    Table("baselines", "", ["algorithm", *(COLUMNS[key] for key in keys)], rows).show()
    for label, result in results.items():
        for note in _notes(label, result):
            print(note)
    print(f"Brackets are 95% intervals over seeds. Results: {document['run_dir']}")


def _notes(label: str, result: dict[str, Any]) -> Iterator[str]:
    if result["diverged_seeds"]:
        yield f"{label} diverged in {result['diverged_seeds']} of {result['seeds']} runs."
    for play in ("online", "greedy"):
        share = result.get(f"{play}_cut_off") or 0
        if share < NOTABLE_CUT_OFF:
            continue
        note = f"{label}: the time limit cut off {share:.0%} of {play} episodes"
        if play == "greedy" and result.get("seeds", 1) > 2:
            median_return = median(result["per_seed"]["greedy_return"])
            note += f"; the median seed scores {median_return:.5g}"
        yield f"{note}."


def _cell(result: dict[str, Any], key: str) -> str:
    from distributed_rl.intervals import Estimate

    if result.get(key) is None and result["diverged_seeds"] and f"{key}_interval" in result:
        return "diverged"
    return str(Estimate(result.get(key), result.get(f"{key}_interval"), style=".5g"))
