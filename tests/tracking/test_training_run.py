import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from distributed_rl.config.loading import PRESETS
from distributed_rl.errors import InputError
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.lookup import find_checkpoint
from distributed_rl.runs.run_config import config_of_run
from distributed_rl.training.train import train

SETTINGS = {
    "games": "CartPole-v1",
    "total_steps": 1000,
    "log_period_seconds": 0.05,
    "exploration.kind": "ladder",
    "cluster.cpus": 1,
    "eval": {"period_steps": 1000, "episodes": 2},
}


def resolve_elsewhere(reference):
    """In a new process, since the client keeps its server and login for life."""
    script = (
        "import sys; from distributed_rl.runs.lookup import *; print(find_checkpoint(sys.argv[1]))"
    )
    return subprocess.run([sys.executable, "-c", script, reference], capture_output=True, text=True)


def test_a_real_run_reaches_wandb_whole(local_ray, tmp_path, monkeypatch, read_back, request):
    monkeypatch.chdir(tmp_path)
    for name, value in {"SWEEP_ID": "sweep", "RUN_ID": "trial7", "PROJECT": "theirs"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)  # as `wandb agent` does
    result = train("debug", SETTINGS)
    (part,) = read_back(result.run_dir)
    rows = RunFolder(result.run_dir).rows()

    assert (part["run"][0]["run_id"], part["run"][0]["project"]) == ("trial7", "theirs")
    config = part["run"][0]["config"]["update"] | part["config"][0]["update"]
    assert (config["learner.batch_size"], config["versions.ray"]) == (16, ray.__version__)
    assert "git_commit" in config

    for ours, theirs in zip(rows, part["rows"], strict=True):
        assert {key: theirs[key] for key in ours} == pytest.approx(ours)
    names = {key for row in rows for key in row} - {"global_step", "eval/step"}
    assert {part["axes"][name] for name in names if name.startswith("eval/")} == {"eval/step"}
    assert {part["axes"][name] for name in names if not name.startswith("eval/")} == {"global_step"}
    assert part["axes"]["by_frames/episodic_return"] == "frames"
    assert part["axes"]["by_time/episodic_return"] == "wall_time"
    assert any(name.startswith("returns_by_epsilon/") for name in names)
    (table,) = part["files_in"].rglob("*.table.json")
    expected = [["CartPole-v1", False, rows[-1]["eval/episodic_return"]]]
    assert json.loads(table.read_text())["data"] == expected

    manual = (Path(__file__).parents[2] / "docs" / "tracking.md").read_text()
    general = {re.sub(r"(returns|epsilon|held_out)/.*", r"\1/", name) for name in names}
    assert [name for name in general if f"`{name}" not in manual] == []

    best, final = [each for each in part["artifact"] if each["type"] == "model"]
    assert "best" in best["aliases"] and "final" in final["aliases"]
    server = request.getfixturevalue("server")
    for entry in final["manifest"]["contents"]:
        assert Path(entry["local_path"]).is_relative_to(result.run_dir)
        server.files[entry["path"]] = Path(entry["local_path"]).read_bytes()
    fetched = resolve_elsewhere("me/theirs/checkpoint-trial7:final")
    assert fetched.returncode == 0, fetched.stderr
    network = checkpoint.read(Path(fetched.stdout.strip())).network
    saved = checkpoint.read(result.checkpoint).network
    assert all((network[name] == saved[name]).all() for name in saved)


def test_an_artifact_with_no_login_is_an_input_error_and_no_prompt():
    assert re.search("InputError.*not logged in", resolve_elsewhere("me/p/name:best").stderr)


def test_a_missing_folder_is_not_taken_for_an_artifact():
    with pytest.raises(InputError, match="runs/nothing does not exist"):
        find_checkpoint("runs/nothing")


def test_drl_train_takes_what_wandb_agent_makes_of_the_sweep_file():
    sweep = yaml.safe_load((PRESETS / "sweeps" / "pong.yaml").read_text())
    chosen = {key: each.get("values", [5e-5])[-1] for key, each in sweep["parameters"].items()}
    macros = create_sweep_command_args({"args": {k: {"value": v} for k, v in chosen.items()}})
    macros |= {"env": [], "interpreter": [sys.executable], "program": [sweep["program"]]}
    command = [word for each in sweep["command"] for word in macros.get(each[2:-1], [each])]

    printed = yaml.safe_load(subprocess.check_output([*command, "--print_config"]))

    config = config_of_run([printed])
    assert (config.learner.lr, config.learner.max_grad_norm) == (5e-5, None)
    assert (config.network.layer_norm, config.run_dir) == (False, None)
