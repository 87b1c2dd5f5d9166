"""Runs the commands and snippets of each page of the manual, in order, in an empty folder.

They run as written, but on small budgets. Of a block under `<!-- not run: REASON -->`, only the
settings are checked.
"""

import contextlib
import functools
import importlib.util
import math
import re
import shlex
import sys
from pathlib import Path

import pytest

import distributed_rl
from distributed_rl.cli.main import main
from distributed_rl.config.loading import to_flags
from tests.reused_actors import ray_reusing_actors

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+ -->\n)?^```(\w+)\n((?s:.*?))^```", re.MULTILINE)
FILE_NAME = re.compile(r"# ([\w.]+\.(?:py|yaml))\n")

TRAINING = {
    "replay.min_steps": 100,
    "replay.capacity": 2000,
    "replay.samples_per_step": 1,
    "workers.count": 1,
    "workers.envs": 4,
    "env.max_frames": 200,
    "eval.period_steps": None,
}
BUDGETS = {
    "eval": {"episodes": 2},
    "watch": {"max_seconds": 1},
    "baseline": {"episodes": 20, "seeds": 2},
    "transfer": {"episodes": 2, "seeds": 1, "total_steps": 600},
}


def budget(command, total_steps):
    """A longer run stays longer, so that resumes and forks still have something to do."""
    if command not in ("train", "sweep"):
        return BUDGETS.get(command, {})
    return TRAINING | {"total_steps": round(50 * math.log2(float(total_steps or 10_000)))}


def run_drl(command, *arguments, is_run):
    if {"--help", "--print_config", "--dry_run"} & {*arguments}:
        extra = []
    elif is_run:
        given = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
        extra = to_flags(budget(command, given.get("--total_steps")))
    elif command in ("train", "submit", "sweep"):
        elsewhere = ("--address=", "--mirror=", "--fork=", "--init_from=")
        arguments = [argument for argument in arguments if not argument.startswith(elsewhere)]
        extra = ["--dry_run" if command == "sweep" else "--print_config"]
    else:
        extra = ["--help"]
    try:
        return main([command, *arguments, *extra])
    except SystemExit as ending:
        return ending.code


def run_shell(text, is_run):
    for line in text.replace("\\\n", " ").splitlines():
        match shlex.split(line, comments=True):
            case []:
                pass
            case ["drl", *arguments]:
                assert run_drl(*arguments, is_run=is_run) == 0, line
            case ["python", "-m", module, *_] if not is_run:
                assert importlib.util.find_spec(module), line
            case ["make", *targets] if not is_run:
                assert all(f"\n{each}:" in (ROOT / "Makefile").read_text() for each in targets)
            case _:
                assert not is_run, f"this check cannot run: {line}"


def on_a_budget(function, command, *arguments, **settings):
    return function(*arguments, **settings | budget(command, settings.get("total_steps")))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The pages share one Ray, whose workers find modules in the folder that it started in."""
    path = tmp_path_factory.mktemp("pages")
    with contextlib.chdir(path), ray_reusing_actors():
        yield path


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_what_a_page_shows_runs(page, folder, tmp_path, monkeypatch):
    for left_over in list(folder.iterdir()):
        left_over.rename(tmp_path / left_over.name)
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    monkeypatch.setenv("WANDB_MODE", "disabled")
    for command in "train", "sweep", "baseline":
        small = functools.partial(on_a_budget, getattr(distributed_rl, command), command)
        monkeypatch.setattr(distributed_rl, command, small)
    names = {}
    for not_run, language, text in BLOCK.findall(page.read_text()):
        if file := FILE_NAME.match(text):
            Path(file[1]).write_text(text)
        elif language == "sh":
            run_shell(text, is_run=not not_run)
        elif language == "python":
            code = compile(text, page.name, "exec")
            if not not_run:
                exec(code, names)
        else:
            assert language in ("text", "mermaid"), f"name the file: {text}"


def anchors(page):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
