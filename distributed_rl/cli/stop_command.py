"""`drl stop`"""

import argparse
import json

from distributed_rl.errors import InputError
from distributed_rl.runs import status


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="FOLDER", help="A run, a sweep, or a folder of them."
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")


def run(arguments: argparse.Namespace) -> None:
    places = ", ".join(arguments.folders)
    if not any(status.survey(arguments.folders)):
        raise InputError(f"there is no run in {places}")
    stopped = status.stop(*arguments.folders)
    if arguments.json:
        print(json.dumps({"stopped": stopped} | status.status(*arguments.folders)))
    elif stopped:
        runs, _ = status.survey(stopped)
        print(status.as_table(runs))
    else:
        print(f"Nothing is running in {places}.")
