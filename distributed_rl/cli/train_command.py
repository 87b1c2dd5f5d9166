"""`drl train`"""

import argparse
import dataclasses
import json
import signal

from distributed_rl import games
from distributed_rl.cli.flags import add_settings, given_settings
from distributed_rl.cli.help import add_short_help
from distributed_rl.config import loading
from distributed_rl.config.training import Config

EXAMPLES = """
  drl train quick --games=breakout --run_dir=runs/a   # Atari in minutes
  drl train --games=CartPole-v1                       # any Gymnasium id
  drl train --run_dir=runs/a --total_steps=1e6        # resume, and go further
  drl train --fork=runs/a --total_steps=2e6 --learner.lr=1e-4   # branch off
"""


def configure(parser: argparse.ArgumentParser, examples: str = EXAMPLES) -> None:
    add_short_help(parser, examples)
    presets = ", ".join(sorted(loading.presets_by_name()))
    parser.usage = "drl train [PRESET_OR_FILE ...] [--setting=value ...]"
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="PRESET_OR_FILE",
        help=f"Applied left to right, before the flags. Presets: {presets}.",
    )
    parser.add_argument("--print_config", action="store_true", help="Print the settings and exit.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, Config)


def run(arguments: argparse.Namespace) -> int:
    from distributed_rl.envs.spec import describing_once

    with describing_once():
        return _train(arguments)


def _train(arguments: argparse.Namespace) -> int:
    from distributed_rl.runs.run_config import config_of_run

    sources = [*arguments.sources, given_settings(arguments, Config)]
    config = config_of_run(sources)
    for game in config.games + config.held_out:
        games.check(game)
    if arguments.print_config:
        print(loading.to_yaml(config), end="")
        return 0

    from distributed_rl.training.train import train

    result = train(*sources, progress=True)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(result), default=str))
    else:
        print(f"Stopped by {result.stopped_by} at step {result.steps:,}.")
        print(f"Checkpoint: {result.checkpoint or 'none'}")
    return 128 + signal.Signals[result.stopped_by] if result.stopped_by.startswith("SIG") else 0
