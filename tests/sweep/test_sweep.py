import json
import signal
import subprocess
import sys
import time

import pytest

from distributed_rl.cli.main import main
from distributed_rl.config.grid import grid
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError
from distributed_rl.jobs.sweep import _conclude, deal_nodes, share_out, sweep
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.lookup import find_checkpoint
from distributed_rl.runs.status import status
from distributed_rl.training.nodes import Node
from tests.made_up import scored_run


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_atari57_with_three_seeds_is_171_runs_in_one_group_seed_by_seed(tmp_path):
    result = sweep("dqn", games="atari57", seeds=3, dry_run=True)

    configs = [trial.config for trial in result.trials]
    assert len({(*config.games, config.seed) for config in configs}) == len(configs) == 171
    assert {config.seed for config in configs[:57]} == {0}
    assert {config.wandb.group for config in configs} == {result.run_dir.name}
    assert list(tmp_path.iterdir()) == []


def test_presets_games_and_settings_multiply():
    settings = {"games": "Pong+qbert", "learner.lr": "1e-4,2.5e-4", "held_out": "alien,boxing"}
    points = dict(grid(["dqn,classic", "debug"], settings))

    assert list(points) == [
        f"{preset},pong+qbert,learner.lr={lr},seed=0"
        for lr in (0.0001, 0.00025)
        for preset in ("dqn", "classic")
    ]
    classic = points["classic,pong+qbert,learner.lr=0.00025,seed=0"]
    assert (classic["learner.lr"], classic["learner.n_step"]) == ("2.5e-4", "1")
    assert (classic["games"], classic["held_out"]) == (["pong", "qbert"], "alien,boxing")


def test_the_default_folder_follows_the_experiment_and_not_its_extent():
    def folder(**settings):
        return sweep("dqn", dry_run=True, **settings).run_dir

    assert folder(seeds=1) == folder(seeds=2, games="pong,qbert", total_steps="1e6")
    assert folder(seeds=1) != folder(seeds=1, learner={"lr": 1})


def test_a_sweeps_folder_alone_starts_no_runs_of_the_default_game(tmp_path):
    scored_run(tmp_path / "s/boxing,seed=0", {"boxing": [1]})
    for settings in {}, {"seeds": 2}, {"total_steps": 10**6}:
        with pytest.raises(InputError, match="repeat its whole command"):
            sweep(run_dir="s", dry_run=True, **settings)
    assert len(sweep(run_dir="s", games="pong", dry_run=True).trials) == 1
    scored_run(tmp_path / "s/pong,seed=0", {"pong": [1]})
    assert len(sweep(run_dir="s", seeds=2, dry_run=True).trials) == 2


def test_each_run_gets_a_mirror_of_its_own(tmp_path):
    trials = sweep(seeds=2, mirror=f"file://{tmp_path}/m/", dry_run=True).trials

    assert trials[1].config.mirror == f"file://{tmp_path}/m/pong,seed=1"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"games": "pong,qbrt"}, "did you mean 'qbert'"),
        ({"learner.lr": "1e-4,fast"}, "learner.lr='fast'"),
        ({"learner.lr": "1e-4,0.0001"}, "both be named"),
        ({"learner.lr": "1e-4,"}, "empty value"),
        ({"seeds": 2, "seed": 1}, "not both"),
        ({"seeds": 1000, "games": "atari57"}, "57,000 runs"),
    ],
)
def test_a_mistake_anywhere_in_the_grid_starts_nothing(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sweep("debug", **settings)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("live", "settings", "expected"),
    [
        ([Node("", 16, 0, 900e9)], {}, (16, 1, 0)),
        ([Node("", 16, 0, 40e9)], {}, (8, 2, 0)),  # compressed, each replay takes 3.4 GB
        ([Node("", 16, 0, 900e9)], {"workers.count": 4}, (4, 4, 0)),
        ([Node("", 16, 0, 900e9)], {"cluster.cpus": 5}, (3, 5, 0)),
        ([Node(name, 32, 2, 200e9, 80e9) for name in "ab"], {}, (4, 16, 1)),
        ([Node(name, 4, 0, 900e9) for name in "abcd"], {}, (16, 1, 0)),
        ([Node(name, 16, 0, 20e9) for name in "ab"], {}, (8, 4, 0)),
        ([Node("", 16, 1, 200e9, 80e9)], {"cluster.gpus": 0.25}, (4, 4, 0.25)),
    ],
)
def test_as_many_run_at_once_as_fit(configure, live, settings, expected):
    slots, share = share_out([configure(settings)] * 20, live, None)

    assert (slots, share["cluster.cpus"], share["cluster.gpus"]) == expected


@pytest.mark.parametrize(
    ("cores", "gpus", "slots", "expected"),
    [
        ([8, 8, 8], [0, 0, 0], 3, ["a", "b", "c"]),
        ([16, 8, 0], [0, 0, 0], 3, ["a", "a", "b"]),
        ([8, 8, 8, 8], [0, 0, 0, 0], 2, ["ac", "bd"]),
        ([8, 8, 32], [1, 1, 0], 2, ["ac", "bc"]),
    ],
)
def test_learners_are_spread_over_the_nodes(cores, gpus, slots, expected):
    live = [Node(*each, 1e11) for each in zip("abcd", cores, gpus, strict=False)]
    share = {"cluster.cpus": sum(cores) // slots, "cluster.gpus": max(gpus)}
    dealt = deal_nodes(live, slots, share)
    assert sorted("".join(node.id for node in own) for own in dealt) == expected


def saved_run(config, **counters):
    """Adds a checkpoint to the one run of the sweep in `s`."""
    folder = RunFolder("s/pong,seed=0")
    folder.write_config(config)
    counted = checkpoint.Counters(**counters)
    saved = checkpoint.Checkpoint(config, Spec((4,), 1, 2, False), counted, ["pong"], {}, {})
    checkpoint.write(path := checkpoint.path_for(folder.path, counted.steps), saved)
    return path


def test_max_minutes_is_a_budget_and_an_old_share_is_forgotten(configure):
    config = configure({"cluster.cpus": 1, "max_minutes": 1})
    saved_run(config, steps=5, seconds=120, recent_returns=[3] * 50)

    def trial(**settings):
        return sweep(run_dir="s", dry_run=True, **settings).trials[0]

    assert (trial().status, trial().config.cluster.cpus) == ("waiting", None)
    assert trial(max_minutes=5).settings["max_minutes"] == 3
    assert trial(max_minutes=2).status == trial(stop_at_return=3).status == "finished"


def test_a_run_is_not_finished_until_its_last_checkpoint_is_scored(tmp_path):
    run = scored_run(tmp_path / "s" / "pong,seed=0", {"pong": []}, step=20_000, total_steps=20_000)

    assert sweep(run_dir="s", dry_run=True).trials[0].status == "waiting"
    RunFolder(run).append({"global_step": 20_000, "eval/step": 20_000})
    assert sweep(run_dir="s", dry_run=True).trials[0].status == "finished"


@pytest.mark.parametrize(("pending_steps", "status"), [(15.5, "finished"), (16, "waiting")])
def test_a_run_is_not_finished_while_an_update_is_due(configure, pending_steps, status):
    saved_run(configure("debug"), steps=2000, pending_steps=pending_steps)  # 16 to an update

    assert sweep("debug", run_dir="s", dry_run=True).trials[0].status == status


def test_damage_in_a_run_is_named_and_holds_up_no_sweep(configure, capsys):
    config = configure("debug", {"eval.period_steps": 2000})
    saved_run(config, steps=1000)
    record = saved_run(config, steps=2000) / checkpoint.RECORD_FILE
    history = RunFolder("s/pong,seed=0").metrics_file
    history.write_text('{"global_step": 2000, "eval/step": 2000}\n[garbage\n')
    arguments = ["sweep", "--run_dir=s", "--dry_run"]

    assert main(arguments) == 0
    said = capsys.readouterr()
    assert said.out.startswith("finished") and f"{history}, line 2 is damaged" in said.err

    record.write_text(record.read_text().replace('"steps": 2000', '"steps": "2000"'))
    assert main(arguments) == 0
    said = capsys.readouterr()
    assert said.out.startswith("waiting") and f"{record} is damaged: counters.steps" in said.err


@pytest.mark.parametrize(
    ("counters", "is_kept"),
    [
        ({"steps": 500, "seconds": 60}, True),
        ({"steps": 2000, "seconds": 60, "pending_steps": 16}, True),
        ({"steps": 2000}, False),
        ({"steps": 500, "recent_returns": [3] * 50}, False),
    ],
)
def test_only_a_run_that_is_over_loses_its_replay(configure, counters, is_kept):
    settings = {"max_minutes": 1, "stop_at_return": 3}
    [trial] = sweep("debug", run_dir="s", dry_run=True, **settings).trials
    saved_run(configure("debug", settings), **counters)
    (trial.run_dir / "replay").mkdir()

    _conclude(trial, exit_status=0, is_stopping=False)
    assert (trial.status, (trial.run_dir / "replay").exists()) == ("finished", is_kept)


@pytest.mark.slow
def test_ctrl_c_checkpoints_and_the_next_sweep_finishes_what_is_missing(tmp_path, capsys):
    run = RunFolder(tmp_path / "s" / "Acrobot-v1,seed=0")
    good = ["sweep", "debug", "--run_dir=s", "--json", "--games=Acrobot-v1", "--parallel=1"]
    good += ["--log_period_seconds=0.1", "--wandb.mode=disabled"]
    drl = [sys.executable, "-m", "distributed_rl"]

    first = [*drl, *good, "--seeds=2", "--total_steps=1e9"]
    with subprocess.Popen(first, stdout=subprocess.PIPE) as process:
        while process.poll() is None and not any(row["updates"] for row in run.rows()):
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        trials = json.load(process.stdout)["trials"]
    assert process.returncode == 130
    assert [trial["status"] for trial in trials] == ["stopped", "waiting"]
    before = run.rows()
    step = checkpoint.read(find_checkpoint(run.path)).counters.steps
    assert step == before[-1]["global_step"]
    assert (run.path / "replay").is_dir()

    good.append(f"--total_steps={step + 300}")
    (tmp_path / "s" / "CartPole-v1,seed=0").mkdir()
    (tmp_path / "s" / "CartPole-v1,seed=0" / "in the way").touch()
    second = subprocess.run([*drl, *good, "--games=CartPole-v1,Acrobot-v1"], stdout=subprocess.PIPE)
    failed, finished = json.loads(second.stdout)["trials"]
    assert (second.returncode, failed["status"], finished["status"]) == (1, "failed", "finished")
    assert "is not empty" in failed["error"]
    [listed] = status("s")["sweeps"]
    assert (listed["state"], listed["runs"]) == ("failed", {"failed": 1, "finished": 1})
    assert run.rows()[: len(before)] == before
    assert run.rows()[-1]["global_step"] == step + 300
    assert not (run.path / "replay").exists()

    assert main(good) == 0
    assert "0 of 1 runs to do" in capsys.readouterr().err
