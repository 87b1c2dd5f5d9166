"""`drl export`"""

import argparse
import json

from distributed_rl.cli.flags import add_settings, given_settings
from distributed_rl.config.evaluation import ExportConfig


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "drl export CHECKPOINT --onnx=FILE [--game=GAME]"
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="A checkpoint or a run folder.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, ExportConfig)


def run(arguments: argparse.Namespace) -> None:
    import torch

    from distributed_rl.evaluation.export import export

    torch.set_num_threads(1)  # for a few observations, more only wait for each other
    settings = given_settings(arguments, ExportConfig)
    result = export(arguments.checkpoint, settings.get("onnx", ""), settings.get("game"))
    if arguments.json:
        print(json.dumps(result))
        return
    print(f"Wrote {result['onnx']}: {result['game']} at step {result['step']:,}.")
    for side in "input", "output":
        for name, array in result[f"{side}s"].items():
            print(f"  {side:8}{name}: {array['dtype']} [{', '.join(map(str, array['shape']))}]")
    print(
        f"On {result['checked_steps']} observations of the game, its Q-values are within "
        f"{result['largest_difference']:.1g} of the checkpoint's."
    )
