"""`drl`: picks the command, and turns errors into exit statuses."""

import argparse
import importlib.metadata
import logging
import re
import signal
import sys
from pathlib import Path
from typing import NoReturn

from distributed_rl.cli import streams
from distributed_rl.errors import NO_ROOM, InputError, RunError, Stopped, unknown

# Each has a module NAME_command in this package, with `configure(parser)` and `run(arguments)`.
COMMANDS = {
    "train": "Train a DQN agent, or resume a run.",
    "status": "List runs and sweeps: their state, steps, return, speed and time left.",
    "stop": "End a run or a sweep from another terminal, with a checkpoint.",
    "eval": "Score checkpoints on seen or held-out games.",
    "transfer": "Compare random, zero-shot, fine-tuned and scratch play on held-out games.",
    "watch": "Record a checkpoint playing, with its Q-values.",
    "export": "Write a checkpoint's policy as an ONNX model.",
    "baseline": "Run tabular and linear algorithms over many seeds.",
    "sweep": "Train a grid of games, seeds and settings.",
    "report": "Turn run folders into one HTML page.",
    "submit": "Send a training run to a cluster as a Ray job.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each message, so that messages print above a live display."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def main(argv: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    with streams.guarded("stderr"):
        try:
            with streams.guarded("stdout"):
                return _run(name, rest)
        except InputError as error:
            print(f"drl: {' '.join(str(error).splitlines())}", file=sys.stderr)
            return 2
        except (RunError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in NO_ROOM:
                raise
            print(f"drl: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt as stop:
            return 128 + signal.Signals[stop.signal if isinstance(stop, Stopped) else "SIGINT"]


def _run(name: str, argv: list[str]) -> int:
    if name in ("-h", "--help"):
        print("usage: drl COMMAND [--help] ...\n")
        print("\n".join(f"  {command:10}{summary}" for command, summary in COMMANDS.items()))
        return 0
    if name == "--version":
        print(importlib.metadata.version("distributed-rl"))
        return 0
    logger = logging.getLogger("distributed_rl")
    logger.handlers = [_Stderr()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    sys.path.append(str(Path.cwd()))  # finds a user's module:Id, as `python -m` would
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    command = importlib.import_module(f"{__package__}.{name}_command")
    parser = _Parser(
        prog=f"drl {name}",
        description=COMMANDS[name],
        allow_abbrev=False,
        conflict_handler="resolve",
    )
    command.configure(parser)
    importlib.import_module(f"{__package__}.flags").add_kwargs(parser, argv)
    arguments, extra = parser.parse_known_intermixed_args(argv)
    if extra:
        flags = re.findall(r"--([\w.]+)", parser.format_help())
        loading = importlib.import_module("distributed_rl.config.loading")
        raise loading.unknown_setting(extra[0].lstrip("-").partition("=")[0], flags)
    return command.run(arguments) or 0
