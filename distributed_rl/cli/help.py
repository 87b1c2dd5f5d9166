"""The one screen of `--help` for the commands that take every training setting."""

import argparse
from typing import Any

from distributed_rl.config import loading
from distributed_rl.config.training import Config
from distributed_rl.errors import unknown

COMMON_SETTINGS = {
    "games": "Atari games, Gymnasium ids, or your module:Class",
    "total_steps": "When to stop; 1e6 is fine",
    "max_minutes": "Or stop after this long",
    "run_dir": "Its folder; one that holds a run is resumed",
    "seed": "Seeds the network, the games and sampling",
    "learner.lr": "The learning rate",
    "learner.gamma": "The discount",
    "replay.samples_per_step": "The replay ratio: samples for each step played",
    "workers.count": "Processes that play; sized to the machine if unset",
    "wandb.mode": "online, offline or disabled",
}


def add_short_help(parser: argparse.ArgumentParser, examples: str) -> None:
    """Replaces `--help`, which then takes a topic: `all`, or a group of settings."""

    class ShowHelp(argparse.Action):
        def __call__(self, _: Any, __: Any, topic: Any, option: Any = None) -> None:
            print(_of_topic(parser, topic) if topic else _overview(parser, examples))
            parser.exit()

    parser.add_argument(
        "-h", "--help", action=ShowHelp, nargs="?", metavar="TOPIC", default=argparse.SUPPRESS
    )


def _groups() -> list[str]:
    sections = (key.partition(".")[0] for key in loading.fields(Config) if "." in key)
    return [section for section in dict.fromkeys(sections) if section != "forked_at"]


def _overview(parser: argparse.ArgumentParser, examples: str) -> str:
    lines = [f"usage: {parser.usage}", examples.rstrip(), "", "Presets, which stack left to right:"]
    for name, file in sorted(loading.presets_by_name().items()):
        first_line = file.read_text(encoding="utf-8").partition("\n")[0]
        lines.append(f"  {name:12}{first_line.removeprefix('# ')}")
    lines += ["", "The settings that most people need:"]
    lines += [f"  --{key:25}{text}" for key, text in COMMON_SETTINGS.items()]
    lines += ["", "--help=all explains every flag, and --help=GROUP those of one group:"]
    return "\n".join([*lines, f"  {' '.join(_groups())}"])


def _of_topic(parser: argparse.ArgumentParser, topic: str) -> str:
    everything = parser.format_help()
    if topic == "all":
        return everything.rstrip()
    if topic not in _groups():
        raise unknown("topic of --help", topic, ["all", *_groups()])
    return next(part for part in everything.split("\n\n") if part.startswith(f"{topic}:")).rstrip()
