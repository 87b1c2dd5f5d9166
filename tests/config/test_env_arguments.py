"""`env.kwargs` and `env.wrappers`, by every way in which settings travel."""

import pytest
import yaml

from distributed_rl.cli.main import main
from distributed_rl.config import loading
from distributed_rl.config.evaluation import EvalConfig
from distributed_rl.config.training import Config
from distributed_rl.errors import InputError
from distributed_rl.jobs import sweep
from distributed_rl.runs import checkpoint, experiments
from distributed_rl.runs.run_config import config_of_run
from tests.made_up import scored_run
from tests.own_envs import Counter, Scaled

GAME, SCALED = "tests.own_envs:Counter", "tests.own_envs:Scaled"
AWKWARD = {
    **{"texts": ["1e-4", "None", "007", "off", "", "a, b: [c", "12:00", "é"], "text": "5"},
    **{"numbers": [1e-5, 1e22, -3, 2.0], "flags": [True, None], "empty": {}, "none": []},
    **{"config": {"inner": {"x": 1}}, "dotted": {"a.b": 1}, "rows": [{"a": [1]}]},
}


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        assert main(["train", f"--games={GAME}", *map(str, arguments), "--print_config"]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("7", 7), ("1e-4", 1e-4), ("False", False), ("null", None), ("'7'", "7"), ("off", "off")],
        *[("4x4", "4x4"), ("a: b # c", "a: b # c"), ("[1, two]", [1, "two"])],
        ('{"a": {b: 1e3}}', {"a": {"b": 1000.0}}),
    ],
)
def test_a_flag_s_value_has_the_type_that_it_looks_like(printed, text, value):
    given = yaml.safe_load(printed(f"--env.kwargs.x={text}"))["env"]["kwargs"]["x"]
    assert (given, type(given)) == (value, type(value))


def test_values_survive_flags_files_and_checkpoints(printed, tmp_path):
    env = {"kwargs": AWKWARD, "wrappers": [SCALED, {SCALED: {"factor": 1e-5}}]}
    flags = loading.to_flags(loading.stack(Config, [{"env": env}]))
    (file := tmp_path / "my.yaml").write_text(printed(*flags))
    run = scored_run(tmp_path / "run", {GAME: []}, env=env)
    for config in (
        loading.load(Config, [file]),
        checkpoint.latest_record(run).config,
        config_of_run([{"run_dir": run, "env": env}]),
    ):
        assert repr(config.env.arguments) == repr(env)


def test_arguments_stack_one_by_one_in_training_and_in_evaluation(tmp_path):
    (file := tmp_path / "my.yaml").write_text(
        "env:\n  kwargs:\n    config: {lanes: 3, cars: 9}\n"
        f"  wrappers:\n  - {SCALED}: {{factor: 3}}"
    )
    trained = loading.load(Config, [file, {"env.kwargs.config.cars": 20}]).env
    assert trained.kwargs == {"config": {"lanes": 3, "cars": 20}}
    changes = loading.load(EvalConfig, [{"env.kwargs.config": {"lanes": 4}}]).env
    assert changes.applied_to(trained).arguments == {
        "kwargs": {"config": {"lanes": 4, "cars": 20}},
        "wrappers": [{SCALED: {"factor": 3}}],
    }
    assert loading.load(EvalConfig, [{"env.wrappers": []}]).env.applied_to(trained).wrappers == []


def test_a_resume_cannot_add_an_argument(tmp_path):
    run = scored_run(tmp_path / "run", {GAME: []})
    with pytest.raises(InputError, match=r"cannot change env.kwargs.length \(unset → 3\)"):
        config_of_run([{"run_dir": run, "env.kwargs.length": 3}])


def test_both_are_axes_of_a_sweep_and_tell_its_experiments_apart(monkeypatch, tmp_path):
    results = []
    dry = sweep.sweep
    monkeypatch.setattr(sweep, "sweep", lambda *a, **k: results.append(dry(*a, **k)) or results[0])
    axes = ["--env.kwargs.size=[1,2],7", f"--env.wrappers=[],{{{SCALED}: {{factor: 3}}}}"]
    assert main(["sweep", f"--games={GAME}", *axes, f"--run_dir={tmp_path}", "--dry_run"]) == 0
    env = {"kwargs": {"size": [[1, 2], 7]}, "wrappers": [[], {Scaled: {"factor": 3}}]}
    results.append(dry(games=Counter, env=env, run_dir=tmp_path, dry_run=True))

    for result in results:
        assert [trial.run_dir.name.split(",", 1)[1] for trial in result.trials] == [
            f"env.kwargs.size={size},env.wrappers={wrappers},seed=0"
            for size in ("1+2", 7)
            for wrappers in ("none", "Scaled+factor+3")
        ]
        last = result.trials[-1]
        assert last.config.env.arguments == {
            "kwargs": {"size": 7},
            "wrappers": [{SCALED: {"factor": 3}}],
        }
        assert f'--env.wrappers=[{{"{SCALED}": {{"factor": 3}}}}]' in loading.to_flags(
            last.settings
        )
    configs = {trial.run_dir: trial.config for trial in result.trials[::2]}
    configs[tmp_path / "plain"] = config_of_run([{"games": GAME}])
    assert [each.label for each in experiments.group(configs)] == [
        f"env.kwargs.size={size}" for size in ("1+2", 7, "unset")
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env.kwargs: 3", "env.kwargs=3: input should be a valid dictionary"),
        ("env.kwargs: {a: 1, a: 2}", "a name that is repeated"),
        ("env.kwargs.a: &loop [*loop]", "nested too deeply"),
        ("env.kwarg.a: 1", "unknown setting"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, text, message):
    (file := tmp_path / "my.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        loading.load(Config, [file])
