"""`drl submit`"""

import argparse
import logging
import os
import sys

from distributed_rl.cli import train_command
from distributed_rl.cli.flags import given_settings
from distributed_rl.config.training import Config

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
EXAMPLES = """
  drl submit apex --games=qbert --run_dir=runs/a --address=http://127.0.0.1:8265
It takes the flags of drl train. --address is the job server, and paths are
on the head, from its home. --include=FILE uploads a file that your game needs.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    train_command.configure(parser, EXAMPLES)
    parser.usage = "drl submit [PRESET_OR_FILE ...] [--address=URL] [--setting=value ...]"
    parser.description = (
        f"{parser.description} Here --address is the job server's URL [RAY_API_SERVER_ADDRESS, "
        f"or {DEFAULT_ADDRESS}], and folders are on the head, from its home."
    )
    parser.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="FILE",
        help="Also upload this file, for an environment of your own. May be repeated.",
    )


def run(arguments: argparse.Namespace) -> int:
    address = vars(arguments).pop("address", os.getenv("RAY_API_SERVER_ADDRESS", DEFAULT_ADDRESS))
    if arguments.print_config:
        return train_command.run(arguments)

    from distributed_rl.jobs.submit import submit

    logging.getLogger("ray").setLevel(logging.WARNING)
    result = ""

    def show(text: str) -> None:
        nonlocal result
        print(text, end="", file=sys.stderr if arguments.json else sys.stdout, flush=True)
        found = [line for line in text.splitlines() if line.startswith('{"run_dir"')]
        result = found[-1] if found else result

    sources = [*arguments.sources, given_settings(arguments, Config)]
    flags = ["--json"] if arguments.json else []
    status = submit(sources, address, show, arguments.include, flags)
    if result:
        print(result)
    return status
