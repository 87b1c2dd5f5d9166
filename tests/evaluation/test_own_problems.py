"""Evaluation and `load_policy` on users' environments. Tasks run in this process."""

import csv
import functools
import importlib
import json
import sys
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation

from distributed_rl import InputError, evaluate, load_policy, report
from distributed_rl.cli.main import main
from distributed_rl.envs.spec import open_game
from distributed_rl.evaluation import evaluate as evaluation
from distributed_rl.evaluation.play import Episode, Player, Rules, play
from distributed_rl.evaluation.policy import Greedy, Policy
from distributed_rl.results import publishing
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.run_config import config_of_run
from distributed_rl.training import resume
from tests import own_envs
from tests.made_up import Page
from tests.own_envs import Auction, Counter, Flaky, Gives, Spaces

COUNTER = "tests.own_envs:Counter"


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    def play_all(plan, config):
        for job in plan.jobs():
            greedy = Greedy(checkpoint.read(job.policy)) if job.policy else None
            for episode, outcome in play(list(job.episodes), job.rules, greedy):
                job.episodes[episode](outcome)
        return 0.0

    monkeypatch.setattr(evaluation, "_play", play_all)


def only_game(result):
    [figures] = result["games"].values()
    return figures


@pytest.mark.parametrize("source", ["info", "method", "observation"])
def test_the_agent_its_random_moves_and_random_play_are_all_legal(make_run, source):
    run = make_run(games=Auction, always=3, env={"kwargs": {"source": source}})
    figures = only_game(evaluate(run, episodes=8, epsilon=0.3))  # an illegal move would exit
    assert figures["lengths"] == figures["random"]["lengths"] == [6] * 8


def test_an_edit_of_the_environments_code_is_played_again(make_run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_env.py").write_text(
        "import gymnasium\n"
        "from edited_rules import PAY\n"
        "def make():\n"
        "    env = gymnasium.make('CartPole-v1', max_episode_steps=3)\n"
        "    return gymnasium.wrappers.TransformReward(env, lambda _: PAY)\n"
    )
    (tmp_path / "edited_rules.py").write_text("PAY = 1.0")
    run = make_run(games="edited_env:make")
    assert only_game(evaluate(run, episodes=4))["returns"] == [3] * 4

    (tmp_path / "edited_rules.py").write_text("PAY = 123.0")
    for module in "edited_rules", "edited_env":
        importlib.reload(sys.modules[module])
    figures = only_game(evaluate(run, episodes=2))
    assert figures["returns"] == figures["random"]["returns"] == [369] * 2
    assert ">369" in report(run, out=tmp_path / "report.html").read_text()

    (tmp_path / "edited_rules.py").write_text("PAY = 1.0")
    assert only_game(evaluate(run, episodes=4))["returns"] == [3] * 4
    assert ">369" not in report(run, out=tmp_path / "report.html").read_text()


def test_a_policy_keeps_to_a_mask(make_run):
    policy = load_policy(make_run(games="Taxi-v4", always=4))
    env = gymnasium.make("Taxi-v4")
    states, masks = zip(
        *((s, info["action_mask"]) for s, info in map(_reset(env), range(60))), strict=True
    )
    expected = [4 if mask[4] else mask.argmax() for mask in masks]
    assert policy(np.array(states), action_mask=np.array(masks)).tolist() == expected
    assert [policy(s, action_mask=m) for s, m in zip(states, masks, strict=True)] == expected
    assert len(set(expected)) > 2 and policy(states[0]) == 4
    for mask, message in (np.zeros(6), "no legal action"), ([1, 1], "2 entries, not 6"):
        with pytest.raises(InputError, match=message):
            policy(0, action_mask=mask)

    run = make_run("dict", games=Auction, always=3, env={"kwargs": {"source": "observation"}})
    batch = {"state": np.arange(3), "action_mask": Auction.ALLOWED}
    assert load_policy(run)(batch).tolist() == [0, 3, 0]


def _reset(env):
    return lambda seed: env.reset(seed=seed)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 1, (3,)),
        spaces.Dict(image=spaces.Box(-1, 1, (36, 36, 1)), speed=spaces.Box(-1, 1, (2,))),
    ],
    ids=["vector", "parts"],
)
def test_a_policy_on_gymnasium_s_stacks_sees_what_evaluation_sees(make_checkpoint, space):
    game = functools.partial(Spaces, space)
    saved = make_checkpoint(games=game, env={"frame_stack": 3})
    rules = Rules(saved.config.env, saved.spec, 0)
    player = Player(open_game("Spaces", rules.protocol, rules.spec, seed=5), 5, rules)
    env, policy = FrameStackObservation(game(), 3, padding_type="zero"), Policy(saved)
    observation, _ = env.reset(seed=5)
    for _ in range(4):
        [q] = Greedy(saved)(player.observation[None], player.env.legal[None])
        assert policy.q_values(observation) == pytest.approx(q, abs=1e-6)
        player.step(q)
        observation = env.step(player.action)[0]


def test_other_arguments_or_wrappers_are_a_held_out_game(make_run, tmp_path, capsys):
    run = make_run(
        games=Counter, always=1, env={"kwargs": {"length": 4}, "wrappers": own_envs.Scaled}
    )

    def scored(*flags):
        assert main(["eval", str(run), "--episodes=2", "--epsilon=0", "--json", *flags]) == 0
        figures = only_game(json.loads(capsys.readouterr().out))
        return figures["mean"], figures["held_out"]

    assert scored() == scored("--env.kwargs.length", "4") == (8, False)
    assert scored("--env.kwargs.length=6") == (12, True)
    assert scored("--env.wrappers=[]") == (4, True)
    tables = Page(report(run, out=tmp_path / "report.html")).tables
    assert tables["games-seen"][1][1] == "8.00"
    scores = [{"12.0", "4.00"} & set(row) for row in tables["games-held_out"][1:]]
    assert scores in ([{"12.0"}, {"4.00"}], [{"4.00"}, {"12.0"}])  # a row for each task


def test_arguments_that_an_ancestor_trained_with_are_not_held_out(make_run, configure, tmp_path):
    parent = make_run("parent", games=Counter, always=1, env={"kwargs": {"length": 4}})
    trained = checkpoint.latest_record(parent)
    config = configure(trained.config, {"env.kwargs.length": 9}, init_from=parent)
    start, spec = resume.start(config, RunFolder(tmp_path / "child"))
    fields = (start.counters, start.trained_on, start.snapshot.network, None)
    checkpoint.write(
        tmp_path / "c", checkpoint.Checkpoint(config, spec, *fields, start.earlier_arguments)
    )
    results = [evaluate(tmp_path / "c", episodes=1, env={"kwargs.length": n}) for n in (4, 9, 5)]
    assert [only_game(result)["held_out"] for result in results] == [False, False, True]


def test_info_gives_means_and_a_success_rate_everywhere(make_run, tmp_path, capsys):
    run = make_run(games=Counter, always=1, env={"kwargs": {"length": 1}})
    result = evaluate(run, episodes=40, epsilon=0.5)
    figures = only_game(result)
    rate = figures["returns"].count(1) / 40
    assert 0.5 < rate < 1 and figures["success_rate"] == rate
    assert figures["info"] == {"count": 1, "is_success": rate}
    assert figures["random"]["success_rate"] == figures["random"]["mean"]
    assert (
        publishing.metrics(result).items()
        >= {"eval/success_rate": rate, "eval/info/count": 1}.items()
    )
    assert only_game(evaluate(run, episodes=40, epsilon=0.5)) == figures  # from the record

    assert main(["eval", str(run), "--episodes=40", "--epsilon=0.5"]) == 0
    assert f"success rate {rate:g} [" in " ".join(capsys.readouterr().out.split())
    [file] = run.glob("eval/*.csv")
    rows = {row["measure"]: float(row["value"]) for row in csv.DictReader(file.open())}
    assert rows["info/is_success"] == rate


def test_a_key_of_info_stays_text_in_the_report(make_run, tmp_path):
    key = "<script>$\\x$=1"
    game = functools.partial(Gives, terminated=True, info={key: 2.5})
    folder = RunFolder(make_run(games=game, always=0))
    for step in 50, 100:
        axes = dict.fromkeys(("global_step", "frames", "episodes", "wall_time"), step)
        folder.append(axes | {f"info/{key}": step, "objective/gap": 1})
    evaluate(folder.path, episodes=1)
    page = Page(report(folder.path, out=tmp_path / "out"))
    assert page.tables["info"][1] == ["Gives", f"info/{key}", "2.5"] and "script" not in page.tags
    assert {f"info/{key}", "objective/gap"} <= {t for texts in page.figures.values() for t in texts}


def test_an_episode_whose_environment_raises_is_played_again(make_run, monkeypatch):
    monkeypatch.setattr(Flaky, "calls", 0)
    run = make_run(
        games=Flaky, always=1, env={"kwargs": {"period": 23}}, workers={"overlap": False}
    )
    assert only_game(evaluate(run, episodes=8, epsilon=0))["returns"] == [5] * 8
    assert Flaky.calls > 2 * 8 * 5
    with pytest.raises(ConnectionError):
        evaluate(run, episodes=1, env={"kwargs.period": 2})


def test_episodes_that_wait_do_so_side_by_side(make_checkpoint, monkeypatch):
    monkeypatch.setattr(own_envs.Meets, "barrier", threading.Barrier(4))
    saved = make_checkpoint(games=own_envs.Meets, always=1)
    rules = Rules(saved.config.env, saved.spec, 0, overlap=True)
    played = play([Episode(saved.config.games[0], s) for s in range(4)], rules, Greedy(saved))
    assert [outcome.score for _, outcome in played] == [5] * 4


def test_a_game_that_only_a_notebook_knew_is_explained_and_can_move_to_a_module(make_run):
    run = make_run(games=functools.partial(Counter), always=1)
    del gymnasium.registry["Counter"]
    with pytest.raises(InputError, match=r"script or notebook.*module:Counter"):
        evaluate(run)
    assert config_of_run([{"run_dir": run, "games": Counter}]).games == [COUNTER]
    for game in COUNTER, Counter:
        figures = only_game(evaluate(run, games=game, episodes=1, epsilon=0))
        assert (figures["mean"], figures["held_out"]) == (5, False)


def test_a_policy_with_memory_plays_the_episodes_of_an_evaluation_alone_or_in_a_batch(make_run):
    run = make_run(games="CartPole-v1", network={"memory": "lstm"})
    result = evaluate(run, episodes=3, epsilon=0, random=False)
    policy, seen = load_policy(run), []
    for seed, length in zip(result["episode_seeds"], only_game(result)["lengths"], strict=True):
        env, reward, over, ticks = gymnasium.make("CartPole-v1"), 0, False, []
        observation, _ = env.reset(seed=seed)
        policy.reset()
        while not over:
            ticks.append((observation, reward, policy.q_values(observation, reward=reward)))
            observation, reward, over, *_ = env.step(ticks[-1][2].argmax())
        assert len(ticks) == length
        seen.append(ticks)

    policy.reset()
    rows = [seen[0][:3] + seen[1][:4], seen[2][:7]]
    for time, ticks in enumerate(zip(*rows, strict=True)):
        policy.reset([time == 3, False])
        observations, rewards, alone = map(np.array, zip(*ticks, strict=True))
        assert np.array_equal(policy.q_values(observations, reward=rewards), alone)
    with pytest.raises(InputError, match=r"remembers 2 episode\(s\), not 1: call reset"):
        policy(observations[0])
    with pytest.warns(UserWarning, match="without reward="):
        assert not np.array_equal(policy.q_values(observations), alone)
