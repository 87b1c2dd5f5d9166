"""`drl baseline` and `baseline()`, as a user meets them."""

import json

import numpy as np
import pytest
import yaml
from matplotlib.image import imread
from scipy import stats

import distributed_rl
from distributed_rl.cli.main import main


@pytest.fixture
def drl(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main(["baseline", "--wandb.mode=disabled", "--ray=never", *words])
        return status, *capsys.readouterr()

    return run


def test_json_is_one_document_and_the_run_folder_holds_the_rest(drl, tmp_path):
    status, out, _ = drl("sarsa", "q_learning", "--episodes=500", "--json", "--run_dir=a")
    document = json.loads(out)
    result = document["algorithms"]["q_learning"]
    assert (status, result["greedy_return"], result["optimal_return"]) == (0, -13, -13)
    samples = result["per_seed"]["online_return"]
    expected = stats.ttest_1samp(samples, 0).confidence_interval()
    assert result["online_return_interval"] == pytest.approx(list(expected))

    assert json.loads((tmp_path / "a/results.json").read_text()) == document
    config = yaml.safe_load((tmp_path / "a/config.yaml").read_text())
    assert (config["algorithms"], config["env"]) == (["sarsa", "q_learning"], "CliffWalking-v1")
    rows = [json.loads(line) for line in (tmp_path / "a/metrics.jsonl").read_text().splitlines()]
    rows = [row for row in rows if row["algorithm"] == "q_learning"]
    assert len(rows) <= 201 and rows[-1]["global_step"] == result["steps"]
    sizes = np.diff([row["episode"] for row in rows], prepend=0)
    total = sum(
        size * row["charts/episodic_return"]
        for size, row in zip(sizes, rows, strict=True)
        if row["episode"] > 450
    )
    assert total / 50 == pytest.approx(result["online_return"])


@pytest.mark.parametrize(
    "words",
    [
        ["cliff", "--seeds=1", "--episodes=1"],
        ["baird"],
        ["mc_control", "value_iteration", "--env=Blackjack-v1"],
        ["mountain_car", "--seeds=1", "--episodes=2", "--eval_episodes=1"],
    ],
)
def test_curves_and_values_are_drawn(drl, tmp_path, words):
    assert drl(*words, "--run_dir=a")[0] == 0
    for name in ("curves", "values"):
        assert imread(tmp_path / f"a/pictures/{name}.png").std() > 0.05


def test_divergence_is_a_result_and_not_a_failure(drl):
    status, out, _ = drl("baird", "--pictures=false")
    assert status == 0 and "td0 diverged in 10 of 10 runs" in out
    assert "NaN" not in drl("baird", "--json", "--pictures=false")[1]


def test_a_saved_config_repeats_the_run_and_another_may_not_replace_it(drl, tmp_path):
    words = ["--pictures=false", "--json", "--run_dir=a"]
    kwargs = '--env_kwargs={"is_slippery": false}'
    first = drl("td0", "--env=FrozenLake-v1", kwargs, "--policy=0.1,0.4,0.4,0.1", *words)[1]
    assert drl("a/config.yaml", "--json")[1] == first
    status, _, error = drl("sarsa", *words)
    assert status == 2 and "other settings" in error
    assert (tmp_path / "a/results.json").read_text() == first.strip()


def test_the_curves_reach_wandb(drl, tmp_path):
    assert (
        drl("sarsa", "--episodes=5", "--wandb.mode=offline", "--pictures=0", "--run_dir=a")[0] == 0
    )
    (record,) = tmp_path.glob("a/wandb/offline-run-*/*.wandb")
    last = json.loads((tmp_path / "a/metrics.jsonl").read_text().splitlines()[-1])
    assert b"charts/value_error/sarsa" in record.read_bytes()
    assert str(last["charts/value_error"]).encode() in record.read_bytes()


def test_python_returns_what_the_command_prints(drl, capsys):
    document = distributed_rl.baseline(
        "sarsa",
        "lspi",
        env="FrozenLake-v1",
        env_kwargs={"is_slippery": False},
        alpha=[0.1, 0.5],
        seeds=1,
        pictures=False,
        wandb={"mode": "disabled"},
    )
    assert capsys.readouterr().out == ""
    assert list(document["algorithms"]) == ["sarsa alpha=0.1", "sarsa alpha=0.5", "lspi"]
    printed = json.loads(drl(f"{document['run_dir']}/config.yaml", "--json")[1])
    assert printed["algorithms"] == document["algorithms"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "name a lesson"),
        ("qlearning", "did you mean 'q_learning'"),
        ("sarsa --env=Taxi-v3", "did you mean 'Taxi-v4'"),
        ("sarsa --env=Pendulum-v1", "discrete actions"),
        ("sarsa --env=Pixels-v0", "drl train"),
        ("sarsa --env=Pixels-v0 --features=table", "distinct observations"),
        ("sarsa --env=pong --features=table", "use features=ram"),
        ("sarsa --env=CartPole-v1 --features=table", "use features=tiles"),
        ("sarsa --env=CartPole-v1 --features=fourier --fourier_order=50", "lower fourier_order"),
        ("sarsa --env=CartPole-v1 --low=0,0", "4 numbers"),
        ("sarsa --env=MountainCar-v0 --low=1,1 --high=0,0", "must be below"),
        ("lspi --env=CartPole-v1", "at most 5,000 weights"),
        ("replay_td --replay.capacity=1e12", "GiB"),
        ("first_visit_mc --env=Baird-v0", "can never end"),
        ("mc_control --env=Endless-v0", "did not end once"),
        ("first_visit_mc --behaviour=random", "on-policy"),
        ("td0 --behaviour=1,0,0,0", "never takes an action"),
        ("td0 --policy=0.5,0.5", "4 probabilities"),
        ("td0 --policy=stick_20", "for Blackjack"),
        ("sarsa --alpha=0", "alpha"),
        ("sarsa --alpha=nan", "alpha"),
        ("sarsa --episodes=", "episodes needs a value"),
        ("sarsa --env_kwargs=[1]", "JSON object"),
        ('sarsa --env_kwargs={"typo":1}', "typo"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(drl, tmp_path, words, message):
    status, out, error = drl(*words.split())
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not list(tmp_path.iterdir())


def test_a_reward_that_is_not_a_number_is_named(drl):
    status, _, error = drl("sarsa", "--env=Endless-v0", '--env_kwargs={"reward": "nan"}')
    assert status == 2 and "reward of nan" in error
