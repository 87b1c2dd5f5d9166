"""Unset settings fit the task and the length of the run."""

import pytest

from distributed_rl.config import loading
from distributed_rl.config.training import Config
from distributed_rl.errors import InputError
from distributed_rl.runs.experiments import group
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.run_config import config_of_run

CARTPOLE = {"games": "CartPole-v1"}
CLIFF = {"games": "CliffWalking-v1"}


def flat(config):
    return loading.flatten(config.model_dump(exclude={"fitted"}))


def test_a_long_atari_run_has_the_plain_defaults():
    assert flat(config_of_run([])) == flat(Config())


def test_a_short_atari_run_shortens_its_schedules_and_keeps_its_agent():
    ours, plain = flat(config_of_run([{"total_steps": 100_000}])), flat(Config(total_steps=100_000))
    assert {key: value for key, value in ours.items() if value != plain[key]} == {
        "exploration.anneal_steps": 10_000,
        "replay.min_steps": 5000,
        "learner.lr_schedule_steps": 100_000,
    }


def test_a_small_task_gets_a_budget_unless_something_else_ends_the_run():
    assert config_of_run([CARTPOLE]).total_steps == 200_000
    for rule in {"max_minutes": 60}, {"stop_at_return": 475}:
        config = config_of_run([CARTPOLE, rule])
        assert (config.total_steps, config.learner.lr_schedule_steps) == (50_000_000, 200_000)


def test_what_is_given_is_kept_even_where_it_is_the_plain_default():
    config = config_of_run([CARTPOLE, {"learner.lr": 2.5e-4, "replay.capacity": 300}])
    assert config.learner.lr == 2.5e-4 and "learner.lr" not in config.fitted
    assert config.replay.min_steps == 300


def test_discrete_states_get_one_step_returns():
    assert config_of_run([CLIFF]).learner.n_step == 1
    assert config_of_run([CARTPOLE]).learner.n_step == 3


@pytest.mark.parametrize("task", [CARTPOLE, CLIFF])
@pytest.mark.parametrize("preset", ["classic", "rainbow", "strong"])
def test_a_published_agent_keeps_its_update_rule_on_a_small_task(preset, task):
    on_atari, on_task = config_of_run([preset]).learner, config_of_run([preset, task]).learner
    assert on_task.model_copy(update={"lr_schedule_steps": on_atari.lr_schedule_steps}) == on_atari


def test_a_resume_with_more_steps_changes_no_fitted_setting(tmp_path):
    first = config_of_run([CARTPOLE, {"total_steps": 50_000, "run_dir": tmp_path}])
    RunFolder(tmp_path).write_config(first)
    again = config_of_run([CARTPOLE, {"total_steps": 900_000, "run_dir": tmp_path}])
    assert again == first.model_copy(update={"total_steps": 900_000})


def test_runs_that_differ_only_in_length_or_game_are_one_experiment(tmp_path):
    short = config_of_run([CARTPOLE, {"total_steps": 50_000}])
    runs = {
        "short": short,
        "long": config_of_run([CARTPOLE, {"total_steps": 400_000}]),
        "pong": config_of_run([]),
        "cliff": config_of_run([CLIFF]),
        "printed": config_of_run([short]),
        "edited": config_of_run([short, {"exploration.anneal_steps": 77}]),
    }
    found = group({tmp_path / name: config for name, config in runs.items()})
    assert [{run.name for run in each.runs} for each in found] == [
        runs.keys() - {"edited"},
        {"edited"},
    ]


def test_an_experiment_is_not_named_after_a_folder_that_holds_others_too(tmp_path):
    plain = config_of_run([CARTPOLE])
    other = config_of_run([CARTPOLE, {"learner": {"gamma": 0.5, "n_step": 9, "double": False}}])
    runs = {"sweep/x": plain, "first": plain, "sweep/y": other}
    found = group({tmp_path / name: config for name, config in runs.items()})
    assert [each.label for each in found] == ["sweep + first", "sweep/y"]


def test_a_file_can_extend_a_preset(tmp_path):
    (file := tmp_path / "my.yaml").write_text("learner.lr: 1e-5\nextends: pong\n")
    assert config_of_run([file]) == config_of_run(["quick", {"games": "pong", "learner.lr": 1e-5}])
    file.write_text("extends: quik\n")
    with pytest.raises(InputError, match="did you mean 'quick'"):
        config_of_run([file])
