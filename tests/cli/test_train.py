"""`drl train` as a process."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from distributed_rl.cli.help import COMMON_SETTINGS
from distributed_rl.cli.main import COMMANDS, main
from distributed_rl.config import loading
from distributed_rl.config.training import Config
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.lookup import find_checkpoint

DRL = [sys.executable, "-m", "distributed_rl"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("train pnog", "did you mean 'pong'"),
        ("train missing.yaml", "cannot read missing.yaml"),
        ("train --learner.rl=1", "did you mean 'learner.lr'"),
        ("train --seed", "expected one argument"),
        ("train --seed=-1", "seed='-1'"),
        ("train --games=brekout", "did you mean 'breakout'"),
        ("train --games=CartPole", "did you mean 'CartPole-v"),
        ("train --held_out=alein", "did you mean 'alien'"),
        ("train debug --games=demon_attack:mode=3", "ends every episode of it at once"),
        ("train --games=combat", "two players"),
        ("train --games=nowhere:Env-v0", "cannot import 'nowhere'"),
        ("train --games=nowhere:Env-v0", "run from the folder that holds it"),
        ("train --games=shop.py:Shop", "without .py"),
        ("train --games=tests.toy_envs:Misspelt", "in module tests.toy_envs: 'Misspelt'"),
        ("train --games=Pendulum-v1", "continuous"),
        ("train --games=pong,CartPole-v1", "cannot share a network"),
        ("train --replay.capacity=1e10", "GB of memory"),
        ("train debug --init_from=nothing", "nothing does not exist"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(
    arguments, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("typed", "suggested"),
    [
        ("learner.lr_schedul", "learner.lr_schedule"),
        ("lerner.gamma", "learner.gamma"),
        ("replay.gamma", "learner.gamma"),
        ("total-steps", "total_steps"),
        ("batchsize", "learner.batch_size"),
        ("learning_rate", "learner.lr"),
        ("replay.buffer_size", "replay.capacity"),
        ("learner.momentum", None),
        ("learner.lr_decay", None),
        ("network.dropout", None),
        ("verbose", None),
    ],
)
def test_only_a_near_setting_is_suggested(typed, suggested, capsys):
    assert main(["train", f"--{typed}=1"]) == 2
    hint = f"; did you mean {suggested!r}?" if suggested else ""
    assert capsys.readouterr().err == f"drl: unknown setting {typed!r}{hint}\n"


def help_of(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(arguments))
    assert ending.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command", ["train", "sweep", "submit"])
def test_help_is_one_screen_and_the_rest_is_there_on_request(command, capsys):
    short = help_of(capsys, command, "--help")
    assert len(short.splitlines()) <= 36 and max(map(len, short.splitlines())) <= 80
    assert all(f"\n  {name} " in short for name in loading.presets_by_name())
    assert COMMON_SETTINGS.keys() <= loading.fields(Config).keys()
    everything = help_of(capsys, command, "--help=all")
    assert all(f"--{key} " in everything for key in loading.fields(Config))
    group = help_of(capsys, command, "--help", "replay")
    assert "--replay.capacity" in group and "--learner." not in group


def test_printed_settings_are_a_config_file(capsys, tmp_path):
    assert main(["train", "pong", "--learner.lr", "1e-4", "debug", "--print_config"]) == 0
    (tmp_path / "my.yaml").write_text(printed := capsys.readouterr().out)
    assert main(["train", str(tmp_path / "my.yaml"), "--print_config"]) == 0
    assert capsys.readouterr().out == printed and "lr: 0.0001" in printed


@pytest.mark.parametrize("command", COMMANDS)
def test_help_loads_nothing_heavy(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *DRL[1:], command, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert f"drl {command}" in done.stdout and not imported & {"torch", "ray", "wandb", "numba"}


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_run_stays_on_loopback_and_a_signal_checkpoints_it(tmp_path, number):
    arguments = ["pong", "debug", "--total_steps=1e7", "--workers.envs=2", "--json"]
    process = psutil.Popen(
        [*DRL, "train", *arguments, f"--run_dir={tmp_path}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        while not any(row["updates"] for row in RunFolder(tmp_path).rows()):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.2)
        family = [process, *process.children(recursive=True)]
        sockets = [c for c in psutil.net_connections() if c.pid in {p.pid for p in family}]
        commands = [str(p.as_dict(["cmdline"])) for p in family if p.is_running()]
    finally:
        os.killpg(process.pid, number)  # to the whole group, as a terminal and `timeout` do
    output, errors = process.communicate(timeout=120)

    hosts = {end.ip.removeprefix("::ffff:") for c in sockets for end in (c.laddr, c.raddr) if end}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts)
    assert not any("dashboard.py" in command for command in commands)  # it queries cloud metadata
    assert process.returncode == 128 + number, errors
    result = json.loads(output)
    assert checkpoint.read(find_checkpoint(tmp_path)).counters.steps == result["steps"] > 0
    assert RunFolder(tmp_path).rows()[-1]["global_step"] == result["steps"]
    assert "sticky 0.25" in errors and "Traceback" not in errors and "Warning" not in errors
    assert not re.search(r"\.cc:\d+|\bINFO\b|A\.L\.E", errors)  # Ray's and the emulator's banners
    _, left = psutil.wait_procs(family, timeout=10)
    assert not [p for p in left if p.status() != psutil.STATUS_ZOMBIE]
