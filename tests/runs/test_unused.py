"""A setting is never accepted and then ignored."""

import pytest

from distributed_rl import InputError, ray_session, sweep, train
from distributed_rl.config import loading
from distributed_rl.runs.run_config import config_of_run
from tests.made_up import scored_run

CARTPOLE = {"games": "CartPole-v1"}
PRESETS = sorted(file.stem for file in loading.PRESETS.glob("*.yaml"))


class ReachedRay(Exception):
    pass


@pytest.fixture(autouse=True)
def without_ray(monkeypatch, tmp_path):
    def connect(address):
        raise ReachedRay

    monkeypatch.setattr(ray_session, "connect", connect)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", [train, sweep])
@pytest.mark.parametrize(
    ("key", "value", "others"),
    [
        ("network.motion_gain", 8, {"network.trunk": "impala"}),
        ("network.motion_gain", 8, {"env.frame_stack": 1}),
        ("network.motion_gain", 8, CARTPOLE),
        ("exploration.end", 0.1, {"exploration.kind": "ladder"}),
        ("exploration.ladder_base", 0.1, {}),
        ("learner.shift_pixels", 2, CARTPOLE),
        ("env.frame_skip", 2, CARTPOLE),
        ("workers.overlap", True, {}),
    ],
)
def test_the_user_s_own_idle_setting_is_refused(command, key, value, others):
    with pytest.raises(InputError, match=f"^{key} has no effect without"):
        command("debug", **{key: value}, **others)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_s_is_not(preset):
    with pytest.raises(ReachedRay):
        train(preset, "debug", CARTPOLE, {"exploration.kind": "ladder", "held_out": []})


def test_a_later_source_may_set_an_earlier_choice_aside_but_not_the_other_way_round():
    sources = [{"exploration.end": 0.1}, {"exploration.kind": "ladder"}]
    with pytest.raises(ReachedRay):
        train("debug", *sources, CARTPOLE)
    with pytest.raises(InputError, match=r"exploration\.end has no effect"):
        train("debug", *reversed(sources), CARTPOLE)


def test_nor_is_one_in_a_printed_file_or_in_a_preset_that_a_file_extends(tmp_path):
    (tmp_path / "printed.yaml").write_text(
        loading.to_yaml(config_of_run(["apex", "debug", CARTPOLE]))
    )
    (tmp_path / "mine.yaml").write_text(
        "extends: debug\ngames: CartPole-v1\nexploration.kind: ladder"
    )
    for file in "printed.yaml", "mine.yaml":
        with pytest.raises(ReachedRay):
            train(file)


def test_nor_is_one_that_a_run_was_begun_with_or_that_part_of_a_sweep_uses(tmp_path):
    idle = {"exploration.kind": "ladder", "exploration.end": 0.1}
    scored_run(tmp_path / "old" / "pong,seed=0", {"pong": []}, **idle)
    assert sweep(**idle, run_dir="old", dry_run=True).trials[0].config.exploration.end == 0.1

    trials = sweep(**idle | {"exploration.kind": "annealed,ladder"}, dry_run=True).trials
    assert ["exploration.end" in trial.settings for trial in trials] == [True, False]
