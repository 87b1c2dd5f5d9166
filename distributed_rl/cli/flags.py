"""Command-line flags made from a settings model."""

import argparse
from typing import Any, Literal, get_args, get_origin

from distributed_rl.config import values
from distributed_rl.config.fields import Section
from distributed_rl.config.loading import KWARGS, fields, is_known, is_untyped


def add_settings(parser: argparse.ArgumentParser, model: type[Section]) -> None:
    """Adds `--section.name=value` for every setting. The model parses the values."""
    groups = {"": parser.add_argument_group("settings")}
    for key, field in fields(model).items():
        section = key.rpartition(".")[0]
        if section not in groups:
            groups[section] = parser.add_argument_group(section)
        is_choice = get_origin(field.annotation) is Literal
        default = (
            "" if field.default in (None, {}) or field.is_required() else f" [{field.default}]"
        )
        groups[section].add_argument(
            f"--{key}",
            default=argparse.SUPPRESS,
            metavar="|".join(map(str, get_args(field.annotation))) if is_choice else "X",
            help=f"{field.description}{default}".replace("%", "%%"),
        )


def add_kwargs(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Adds each `--env.kwargs.NAME` that is on the command line, if the command takes them."""
    flags = {argument.partition("=")[0] for argument in argv}
    flags = {flag for flag in flags if flag.startswith(f"--{KWARGS}.")}
    if flags and f"--{KWARGS}" in parser.format_help():
        for flag in flags:
            parser.add_argument(flag, dest=flag[2:], default=argparse.SUPPRESS)


def given_settings(
    arguments: argparse.Namespace, model: type[Section], as_axes: bool = False
) -> dict[str, Any]:
    """The settings that were really on the command line, as a source for `config.loading`.

    `as_axes` reads an untyped one as a comma list of a sweep's choices.
    """
    known = fields(model)
    given = {key: text for key, text in vars(arguments).items() if is_known(key, known)}
    for key in filter(is_untyped, given):
        given[key] = values.parse(key, f"[{given[key]}]" if as_axes else given[key])
    return given
