"""Settings that an earlier release stored, by each way in which they are read."""

import json
import shutil

import pytest
import yaml

from distributed_rl.config import loading, migration
from distributed_rl.config.training import CheckpointConfig
from distributed_rl.errors import InputError
from distributed_rl.jobs.sweep import sweep
from distributed_rl.reporting.reading import read_all
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.lookup import find_checkpoint
from distributed_rl.runs.mirror import Mirror
from distributed_rl.runs.run_config import config_of_run
from tests.made_up import scored_run


@pytest.fixture
def run(tmp_path):
    return scored_run(tmp_path / "sweep" / "pong,seed=0", {"pong": []})


def rewrite(run, version, section, values, without=()):
    """Makes the run one that was stored in that version, with those values."""
    file = find_checkpoint(run) / checkpoint.RECORD_FILE
    record = json.loads(file.read_text()) | {"format_version": version}
    record["config"][section] |= values
    for name in without:
        del record["config"][section][name]
    file.write_text(json.dumps(record))
    first_line = f"# format_version: {version}\n" if version > 1 else ""
    (run / "config.yaml").write_text(first_line + yaml.safe_dump(record["config"]))


def as_each_reader_sees_it(run):
    url = f"file://{run.parents[1]}/mirror"
    Mirror(RunFolder(run), url).close()
    configs = [
        checkpoint.read(find_checkpoint(run)).config,
        config_of_run([{"run_dir": run}]),
        config_of_run([{"mirror": url}]),
        read_all([run])[0][run].config,
        sweep(run_dir=run.parent, dry_run=True).trials[0].config,
    ]
    shutil.rmtree(run / "checkpoints")  # config.yaml must do alone
    return [*configs, config_of_run([{"run_dir": run}]), read_all([run])[0][run].config]


@pytest.mark.parametrize(
    ("version", "stored", "expected"),
    [(1, 5.0, CheckpointConfig().period_minutes), (1, 7.0, 7.0), (2, 5.0, 5.0)],
)
def test_only_the_old_default_period_gives_way_to_the_new(run, version, stored, expected):
    rewrite(run, version, "checkpoint", {"period_minutes": stored})

    periods = {config.checkpoint.period_minutes for config in as_each_reader_sees_it(run)}
    assert periods == {expected}


def test_the_old_default_period_is_unset_in_a_stored_file_but_not_in_a_users_own(tmp_path):
    (file := tmp_path / "my.yaml").write_text("checkpoint:\n  period_minutes: 5.0\n")

    assert loading.read_stored(file.read_bytes(), file) == {}
    assert config_of_run([file]).checkpoint.period_minutes == 5


@pytest.mark.parametrize("version", [1, migration.FORMAT_VERSION])
def test_a_renamed_setting_migrates(run, monkeypatch, version):
    def rename(values):
        values["learner.lr"] = values.pop("learner.step_size")

    rewrite(run, version, "learner", {"step_size": 0.125}, without=["lr"])
    monkeypatch.setitem(migration.STEPS, migration.FORMAT_VERSION, rename)
    monkeypatch.setattr(migration, "FORMAT_VERSION", migration.FORMAT_VERSION + 1)

    assert {config.learner.lr for config in as_each_reader_sees_it(run)} == {0.125}
    if version > 1:
        assert config_of_run([run / "config.yaml"]).learner.lr == 0.125


def test_a_stored_file_states_its_version_and_a_later_one_is_refused(run):
    file = run / "config.yaml"
    assert file.read_text().startswith("# format_version: 2\n")
    assert config_of_run([file]) == checkpoint.read(find_checkpoint(run)).config

    file.write_text("# format_version: 99\nnew_setting: 1\n")
    for source in file, {"run_dir": run}:
        with pytest.raises(InputError, match=r"format version 99.*upgrade"):
            config_of_run([source])
