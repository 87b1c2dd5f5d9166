"""Command-line flags made from a settings model."""

import argparse
from typing import Any, Literal, get_args, get_origin

from distributed_rl.config.fields import Section
from distributed_rl.config.loading import fields


def add_settings(parser: argparse.ArgumentParser, model: type[Section]) -> None:
    """Adds `--section.name=value` for every setting. The model parses the values."""
    groups = {"": parser.add_argument_group("settings")}
    for key, field in fields(model).items():
        section = key.rpartition(".")[0]
        if section not in groups:
            groups[section] = parser.add_argument_group(section)
        is_choice = get_origin(field.annotation) is Literal
        default = "" if field.default is None or field.is_required() else f" [{field.default}]"
        groups[section].add_argument(
            f"--{key}",
            default=argparse.SUPPRESS,
            metavar="|".join(map(str, get_args(field.annotation))) if is_choice else "X",
            help=f"{field.description}{default}".replace("%", "%%"),
        )


def given_settings(arguments: argparse.Namespace, model: type[Section]) -> dict[str, Any]:
    """The settings that were really on the command line, as a source for `config.loading`."""
    known = fields(model)
    return {key: value for key, value in vars(arguments).items() if key in known}
