import json

import pytest

from distributed_rl import ray_session
from distributed_rl.cli.main import main
from distributed_rl.runs import checkpoint
from distributed_rl.runs.lookup import find_checkpoint


@pytest.fixture
def refusal(capsys, monkeypatch):
    """The one line that a command ends with, before it starts Ray."""
    monkeypatch.setattr(ray_session, "connect", lambda *_: pytest.fail("Ray was started"))

    def run(*arguments):
        assert main(list(map(str, arguments))) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("eval --games=pnog", "did you mean 'pong'"),
        ("eval --games=heldout", "did you mean 'held_out'"),
        ("eval --games=held_out", "held out no games"),
        ("eval --games=combat", "two players"),
        ("eval --games=freeway:mode=9", "it has 0, 1, 2, 3, 4, 5, 6, 7"),
        ("eval --games=freeway:difficulty=hard", "it has 0, 1"),
        ("eval --games=freeway:speed=1", "mode=N"),
        ("eval --games=CartPole-v1:mode=1", "only Atari"),
        ("eval --games=pong,CartPole-v1", "cannot play CartPole-v1"),
        ("eval --games=Pendulum-v1", "continuous"),
        ("eval --games=", "games"),
        ("eval --episodes=0", "episodes"),
        ("eval --games=atari57 --episodes=1e4", "limit is 100,000"),
        ("eval --epsilon=2", "epsilon"),
        ("eval --env.noop_max=30 --env.max_frames=30", "noop_max"),
        ("eval --env.screen_size=64", "unknown setting"),
        ("transfer --games=pong", "not held out"),
        ("transfer --games=pong:mode=0", "not held out"),
        ("transfer debug --games=qbert --total_steps=100", "learning would never start"),
        ("transfer classic --games=qbert", "keeps the checkpoint's"),
        ("watch --video=a.avi", ".mp4"),
        ("watch --video=a.gif --max_seconds=121", "limit is 120"),
        ("watch --game=atari5", "name one"),
    ],
)
def test_a_wrong_setting_is_named(make_run, refusal, command, message):
    name, *flags = command.split()
    assert message in refusal(name, make_run(always=0), *flags)


def test_a_wrong_checkpoint_is_named(make_run, refusal, tmp_path):
    run = make_run(games="CartPole-v1")
    assert "does not exist" in refusal("eval", tmp_path / "missing")
    assert "holds no checkpoint" in refusal("eval", find_checkpoint(run).parent)
    assert "a folder of runs" in refusal("watch", tmp_path)
    assert "named twice" in refusal("eval", tmp_path, run)
    assert "cannot play pong" in refusal("eval", run, "--games=pong")
    assert "cannot play Acrobot-v1" in refusal("eval", run, "--games=Acrobot-v1")
    assert "named twice" in refusal("eval", run, find_checkpoint(run))

    record = find_checkpoint(run) / checkpoint.RECORD_FILE
    edited = json.loads(record.read_text())
    edited["config"]["network"]["hidden"] = 7
    record.write_text(json.dumps(edited))
    assert "do not fit" in refusal("watch", run)
    record.with_name("network.safetensors").write_bytes(b"cut short")
    assert "damaged" in refusal("eval", run)


def test_a_video_that_cannot_be_made_is_refused(make_run, refusal, tmp_path):
    assert "no rgb_array" in refusal("watch", make_run("ring", games="tests.toy_envs:Ring-v0"))
    run = make_run(always=0)
    (folder := tmp_path / "folder.mp4").mkdir()
    assert "name an .mp4" in refusal("watch", run, f"--video={folder}")
    assert "cannot write" in refusal("watch", run, f"--video={run}/config.yaml/a.mp4")
