"""`drl transfer`"""

import argparse
import json

from distributed_rl.cli.flags import add_settings, given_settings
from distributed_rl.config.evaluation import TransferConfig

COLUMNS = ("random", "zero_shot", "fine_tuned", "scratch")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "drl transfer CHECKPOINT [PRESET_OR_FILE ...] [--setting=value ...]"
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="A checkpoint or a run folder.")
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="PRESET_OR_FILE",
        help="Training settings for both kinds of run, on top of the checkpoint's.",
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, TransferConfig)


def run(arguments: argparse.Namespace) -> None:
    from distributed_rl.jobs.transfer import transfer
    from distributed_rl.results import score_tables
    from distributed_rl.tables import Table

    settings = given_settings(arguments, TransferConfig)
    document = transfer(arguments.checkpoint, *arguments.sources, progress=True, **settings)
    if arguments.json:
        print(json.dumps(document))
        return
    rows = [
        [game, *(score_tables.score(each[kind]) for kind in COLUMNS)]
        for game, each in document["games"].items()
    ]
    Table("transfer", "", ["game", *(kind.replace("_", "-") for kind in COLUMNS)], rows).show()
    protocol = document["protocol"]
    print(score_tables.describe_protocol(protocol))
    print(f"{document['total_steps']:,} steps a run, and {protocol['episodes']} episodes a score.")
    print("Brackets are 95% intervals over seeds, or with a † over one agent's episodes.")
    print(f"Results: {document['run_dir']}")
