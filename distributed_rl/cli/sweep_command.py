"""`drl sweep`"""

import argparse
import json
import shlex
import signal

from distributed_rl.cli.flags import add_settings, given_settings
from distributed_rl.cli.help import add_short_help
from distributed_rl.config.grid import SweepConfig
from distributed_rl.config.training import Config

EXAMPLES = """
  drl sweep quick --games=breakout,qbert --seeds=3 --run_dir=runs/s
  drl sweep dqn,rainbow --learner.lr=1e-4,2.5e-4 --dry_run   # only lists them
Each comma list is an axis of the grid, and --seeds=3 gives seeds 0 to 2.
--parallel=N limits the runs at a time. The same command resumes a sweep.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_short_help(parser, EXAMPLES)
    parser.usage = "drl sweep [PRESET_OR_FILE[,...] ...] [--setting=value[,...] ...]"
    parser.epilog = (
        "Each comma list is an axis of the grid. --games gives a run for each game, and pong+qbert "
        "one run on both. --run_dir is the folder that holds the runs."
    )
    parser.add_argument("sources", nargs="*", metavar="PRESET_OR_FILE", help="As in drl train.")
    parser.add_argument("--dry_run", action="store_true", help="List the runs and start none.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, SweepConfig)
    add_settings(parser, Config)


def run(arguments: argparse.Namespace) -> int:
    from distributed_rl.jobs.sweep import sweep

    settings = given_settings(arguments, SweepConfig)
    settings |= given_settings(arguments, Config, as_axes=True)
    result = sweep(*arguments.sources, dry_run=arguments.dry_run, progress=True, **settings)
    if arguments.json:
        trials = [
            {"run_dir": str(trial.run_dir), "status": trial.status, "error": trial.error}
            for trial in result.trials
        ]
        print(json.dumps({"run_dir": str(result.run_dir), "trials": trials}))
    else:
        for trial in result.trials:
            print(f"{trial.status:9} {trial.run_dir.name}  {trial.error or ''}".rstrip())
        if not arguments.dry_run:
            folder = shlex.quote(str(result.run_dir))
            print(f"To compare them: drl eval {folder} && drl report {folder}")
    if result.stopped_by:
        return 128 + signal.Signals[result.stopped_by]
    states = {trial.status for trial in result.trials}
    if "failed" in states:
        return 1
    return 128 + signal.SIGINT if "stopped" in states else 0
