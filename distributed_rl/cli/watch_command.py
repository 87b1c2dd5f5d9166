"""`drl watch`"""

import argparse
import json

from distributed_rl.cli.flags import add_settings, given_settings
from distributed_rl.config.evaluation import WatchConfig


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "drl watch CHECKPOINT [--setting=value ...]"
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="A checkpoint or a run folder.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, WatchConfig)


def run(arguments: argparse.Namespace) -> None:
    import torch

    from distributed_rl.evaluation.watch import watch

    torch.set_num_threads(1)  # for one image at a time, more only wait for each other
    result = watch(arguments.checkpoint, **given_settings(arguments, WatchConfig))
    if arguments.json:
        print(json.dumps(result))
    else:
        cut = "" if result["ended"] else ", where max_seconds cut the video"
        print(f"{result['game']}: score {result['score']:g} in {result['steps']:,} steps{cut}.")
        print(f"Video: {result['video']}")
