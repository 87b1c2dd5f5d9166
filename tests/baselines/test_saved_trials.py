"""An interrupted baseline resumes, and ends as if it had never stopped."""

import itertools

import pytest

from distributed_rl import InputError, baseline, report, status
from distributed_rl.baselines import saved_trials
from distributed_rl.baselines.trial import Trial

SETTINGS = {"env": "FrozenLake-v1", "seeds": 4, "episodes": 30, "ray": "never"}
SETTINGS |= {"algorithms": "sarsa,td0", "pictures": False, "wandb": {"mode": "disabled"}}


class Killed(BaseException):
    """Nothing catches it, so nothing is saved on the way out."""


def run(folder, ending=None, after=None, **settings):
    """How many trials it ran, and what it left."""
    count, run_trial = itertools.count(), Trial.run

    def run_or_end(trial):
        if next(count) == after:
            raise ending
        return run_trial(trial)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trial, "run", run_or_end)
        figures = baseline(SETTINGS | settings, run_dir=folder)["algorithms"]
    return next(count), (figures, (folder / "metrics.jsonl").read_text())


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return run(tmp_path_factory.mktemp("undisturbed"))[1]


@pytest.mark.parametrize(("ending", "period"), [(KeyboardInterrupt, 1000), (Killed, 0)])
def test_only_the_rest_is_run(undisturbed, tmp_path, monkeypatch, ending, period):
    monkeypatch.setattr(saved_trials, "PERIOD_SECONDS", period)
    for after in 3, 2:
        with pytest.raises(ending):
            run(tmp_path, ending, after)
    assert [each["state"] for each in status(tmp_path)["runs"]] == ["stopped"]
    with pytest.raises(InputError, match="other settings"):
        run(tmp_path, alpha=0.3)

    assert run(tmp_path) == (3, undisturbed)
    assert not (tmp_path / "trials").exists()


def test_damaged_trials_are_run_again(undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_trials, "PERIOD_SECONDS", 0)
    with pytest.raises(Killed):
        run(tmp_path, Killed, 5)
    damaged = tmp_path / "trials/from-2.npz"
    damaged.write_bytes(damaged.read_bytes()[:500])
    assert run(tmp_path) == (6, undisturbed)


def test_a_report_takes_a_finished_baseline_beside_an_interrupted_one(tmp_path):
    run(tmp_path / "runs/whole")
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "runs/part", KeyboardInterrupt, 1)
    report(tmp_path / "runs", out=tmp_path / "report.html")
    assert "td0" in (tmp_path / "report.html").read_text()
