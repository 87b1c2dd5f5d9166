"""`drl status`"""

import argparse
import json

from distributed_rl.runs import status


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="*", metavar="FOLDER", help="A run, or a folder of them. [runs]"
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")


def run(arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(json.dumps(status.status(*arguments.folders)))
        return
    runs, sweeps = status.survey(arguments.folders)
    places = ", ".join(arguments.folders or ["runs"])
    print(status.as_table(runs) if runs else f"There is no run in {places}.")
    for sweep in sweeps:
        name = status.printable(sweep.run_dir)
        print(f"Sweep {name}: {sweep.state}. Its runs: {status.as_counts(sweep.runs)}.")
