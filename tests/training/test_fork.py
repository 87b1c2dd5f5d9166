"""Runs that start from another: `fork` takes everything along, and `init_from` the weights."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

from distributed_rl import InputError, sweep, train
from distributed_rl.agent.optimizer import scheduled_lr
from distributed_rl.runs import checkpoint, experiments
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.fork import branch_off
from distributed_rl.runs.lookup import find_checkpoint
from distributed_rl.runs.run_config import config_of_run
from distributed_rl.runs.saved_replay import SavedReplay

pytestmark = pytest.mark.usefixtures("local_ray")

PARENT = {
    "games": "CartPole-v1",
    "total_steps": 4000,
    "env.kwargs.max_episode_steps": 50,
    "network": {"hidden": 16, "head": "hl_gauss"},
    "replay": {"first_priority": "max", "samples_per_step": 2},
    "learner": {"batch_size": 64, "lr_schedule_steps": 8000},
    "exploration.anneal_steps": 8000,
    "workers": {"count": 1, "envs": 4},
    "wandb.mode": "disabled",
    "eval.period_steps": None,
}


@pytest.fixture(scope="module")
def parent(local_ray, tmp_path_factory):
    return train(PARENT, run_dir=tmp_path_factory.mktemp("parent")).run_dir


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def replay_of(run):
    record = checkpoint.latest_record(run)
    replay = SavedReplay(run, record.spec, 1)
    return replay.read(replay.open(record.counters.steps).numbers).segments


def test_a_fork_takes_everything_along_and_then_needs_its_parent_no_more(parent, tmp_path):
    moved = shutil.copytree(parent, tmp_path / "a")
    before, history = contents(moved), RunFolder(moved).rows()
    changes = {"learner": {"gamma": 0.5, "n_step": 5}, "replay.samples_per_step": 4}
    command = {"fork": moved, "run_dir": tmp_path / "b", **changes}
    command["checkpoint.period_minutes"] = 60  # after a slow start, one would replace the first
    result = train(command, total_steps=4800)
    assert contents(moved) == before

    theirs = checkpoint.read(find_checkpoint(moved), training_state=True)
    first = checkpoint.read(checkpoint.path_for(result.run_dir, 4000), training_state=True)
    assert first.counters == theirs.counters
    np.testing.assert_equal(first.network, theirs.network)
    np.testing.assert_equal(first.training_state, theirs.training_state)
    config = first.config
    assert (config.fork, config.forked_at.steps) == (str(moved), 4000)

    # No second warm-up, and ε and the learning rate go on from where they were.
    assert result.updates - theirs.counters.updates in (50, 51)
    rows = RunFolder(result.run_dir).rows()
    assert rows[: len(history)] == history
    assert rows[-1]["charts/epsilon"] == pytest.approx(0.45, abs=0.06)
    assert rows[-1]["replay/size"] == 4800
    rate = [row["charts/learning_rate"] for row in rows if "charts/learning_rate" in row][-1]
    assert rate == pytest.approx(scheduled_lr(theirs.config.learner, 4800), rel=0.02)

    old, new = replay_of(moved), replay_of(result.run_dir)
    assert np.array_equal(new.action[: len(old.action)], old.action)
    assert set(new.discount[new.priority != 0].tolist()) <= {0, *(0.5**n for n in range(1, 6))}

    shutil.rmtree(moved)
    assert train(command, total_steps=5000, forked_at={"steps": 0}).steps == 5000
    with pytest.raises(InputError, match="cannot change fork"):
        train(command, fork=parent)


@pytest.mark.usefixtures("plain_logging")
def test_a_run_that_outlasts_its_learning_rates_schedule_says_so(parent, tmp_path, caplog):
    train(fork=parent, run_dir=tmp_path / "a", total_steps=4100)
    assert "schedule ends" not in caplog.text
    train(fork=parent, run_dir=tmp_path / "b", total_steps=4100, learner={"lr_schedule_steps": 40})
    assert "it is 6e-05 in place of 0.003" in caplog.text
    assert "--learner.lr_schedule_steps=4100" in caplog.text


def test_a_run_of_version_1_can_be_forked_and_is_left_as_it_was(tmp_path, caplog):
    stored = Path(__file__).parents[1] / "runs/stored/version-1"
    old = shutil.copytree(stored, tmp_path / "old")
    before = contents(old)
    result = train({"wandb.mode": "disabled"}, fork=old, run_dir=tmp_path / "new", total_steps=120)
    assert contents(old) == before
    assert RunFolder(result.run_dir).last_row()["replay/size"] == 120

    again = train(fork=result, run_dir=tmp_path / "again", total_steps=200, learner={"gamma": 0.5})
    assert RunFolder(again.run_dir).last_row()["replay/size"] == 200 - 80


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"total_steps": 4000}, "give the fork a larger --total_steps"),
        ({"network.hidden": 8}, "cannot change network.hidden"),
        ({"learner.optimizer": "adam"}, "cannot change learner.optimizer"),
        ({"replay.segment_steps": 7}, "cannot change replay.segment_steps"),
        ({"games": "Acrobot-v1"}, "cannot play Acrobot-v1"),
        ({"init_from": "a"}, "not both"),
        ({"fork": "nothing"}, "nothing does not exist"),
        ({"exploration.ladder_base": 0.1}, "has no effect"),
    ],
)
def test_a_fork_that_cannot_work_is_refused_and_leaves_nothing(parent, tmp_path, mistake, message):
    with pytest.raises(InputError, match=message):
        train({"fork": parent, "total_steps": 5000}, mistake, run_dir=tmp_path / "b")
    assert not list(tmp_path.iterdir())


def test_init_from_alone_takes_the_game_and_the_network(parent):
    theirs, ours = checkpoint.latest_record(parent).config, config_of_run([{"init_from": parent}])
    assert (ours.games, ours.env, ours.network) == (theirs.games, theirs.env, theirs.network)
    assert config_of_run([{"init_from": parent, "games": "CartPole-v0"}]).env.kwargs == {}


def test_forks_of_an_experiments_seeds_are_one_experiment(parent):
    saved = checkpoint.read(find_checkpoint(parent))

    def fork_of(name, **changes):
        theirs = dataclasses.replace(saved, config=saved.config.model_copy(update=changes))
        return branch_off(theirs, saved.config.model_copy(update={"fork": name}))[0]

    forks = {"a": fork_of("a"), "b": fork_of("b", seed=1), "c": fork_of("c", init_from="other")}
    grouped = experiments.group({Path(name): config for name, config in forks.items()})
    assert [[run.name for run in each.runs] for each in grouped] == [["a", "b"], ["c"]]


def test_a_fork_onto_another_task_forgets_its_parents_scores(parent):
    saved = checkpoint.read(find_checkpoint(parent))
    assert branch_off(saved, config_of_run([{"fork": parent}]))[1].recent_returns
    longer = config_of_run([{"fork": parent, "env.kwargs.max_episode_steps": 99}])
    assert not branch_off(saved, longer)[1].recent_returns


def test_a_sweep_checks_its_parent_first_and_outlives_it(parent, tmp_path):
    moved = shutil.copytree(parent, tmp_path / "CartPole-v1,seed=0")

    def plan(**settings):
        return sweep(fork=str(moved), run_dir=tmp_path / "s", dry_run=True, **settings).trials

    with pytest.raises(InputError, match="larger --total_steps"):
        plan()
    with RunFolder(moved).lock(), pytest.raises(InputError, match="still training"):
        plan(total_steps=5000)
    [trial] = plan(total_steps=4100)
    train(trial.settings)
    shutil.rmtree(moved)
    [trial] = plan(total_steps=5000, max_minutes=10)
    own, parents = checkpoint.latest_record(trial.run_dir), checkpoint.latest_record(parent)
    spent = own.counters.seconds - parents.counters.seconds
    assert trial.settings["max_minutes"] == pytest.approx(10 - spent / 60)


def test_a_sweep_of_forks_is_named_after_the_parents_game(parent, tmp_path):
    axes = {"learner.final_lr_fraction": [0.1, 0.2], "total_steps": 5000}
    trials = sweep(fork=str(parent), run_dir=tmp_path, dry_run=True, **axes).trials
    assert [trial.config.learner.final_lr_fraction for trial in trials] == [0.1, 0.2]
    assert all(trial.run_dir.name.startswith("CartPole-v1,") for trial in trials)
