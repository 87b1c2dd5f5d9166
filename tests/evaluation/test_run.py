"""Everything that needs Ray is here, so that it starts once."""

import csv
import json
import shutil

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from distributed_rl import InputError, RunError, evaluate, load_policy, train
from distributed_rl.cli.main import main
from distributed_rl.evaluation import results, statistics
from distributed_rl.evaluation.periodic import PeriodicEvaluation
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("local_ray")
gymnasium.register_envs(ale_py)


def paying(name, *rewards, steps=1):
    """Registers, in this process alone, a game in which each action earns its reward."""

    class Paying(gymnasium.Env):
        observation_space = gymnasium.spaces.Discrete(1)
        action_space = gymnasium.spaces.Discrete(len(rewards))

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, float(rewards[action]), False, False, {}

    gymnasium.register(name, Paying, max_episode_steps=steps)
    return name


SEEN, UNSEEN = paying("Seen-v0", 1, 2, 3), paying("Unseen-v0", 900, 500, 100)
ENDLESS, BROKEN = paying("Unending-v0", 0, 0, steps=10**9), paying("Broken-v0", None, None)


def plain_loop(env, policy, seeds):
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        score, steps, over = 0.0, 0, False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            score, steps, over = score + reward, steps + 1, terminated or truncated
        yield score, steps


def played(result):
    return list(zip(result["returns"], result["lengths"], strict=True))


@pytest.mark.parametrize(("sticky", "noops"), [(0, 30), (0.25, 0)])
def test_scores_are_those_of_a_plain_gymnasium_loop(make_run, sticky, noops):
    run = make_run(games="space_invaders", **{"env.terminal_on_life_loss": True})
    protocol = {"sticky_actions": sticky, "noop_max": noops}
    result = evaluate(run, episodes=3, epsilon=0, random=False, env=protocol)
    env = gymnasium.make("ALE/SpaceInvaders-v5", frameskip=1, repeat_action_probability=sticky)
    env = FrameStackObservation(AtariPreprocessing(env, noops), 4, padding_type="zero")
    expected = list(plain_loop(env, load_policy(run), result["episode_seeds"]))
    assert played(result["games"]["space_invaders"]) == expected
    assert len(set(expected)) > 1
    assert result["games"]["space_invaders"]["capped"] == 0
    assert protocol.items() | {("epsilon", 0)} <= result["protocol"].items()


def test_short_episodes_are_not_favoured_however_many_run_at_once(make_run):
    run = make_run(games="CartPole-v1")
    result = evaluate(run, episodes=12, epsilon=0)
    expected = plain_loop(gymnasium.make("CartPole-v1"), load_policy(run), result["episode_seeds"])
    assert played(result["games"]["CartPole-v1"]) == list(expected)

    one, five, fewer = (
        evaluate(run, episodes=episodes, epsilon=0.3, batch_size=size)["games"]["CartPole-v1"]
        for episodes, size in [(12, 1), (12, 5), (3, 32)]
    )
    assert one == five
    assert played(fewer) == played(one)[:3]
    assert len(set(one["returns"])) > 3


def test_a_policy_that_never_moves_ends_at_the_cap(make_run):
    run = make_run(games="breakout", always=0, **{"env.max_frames": 1202})
    result = evaluate(run, episodes=2, epsilon=0, random=False)["games"]["breakout"]
    assert (played(result), result["capped"]) == ([(0, 301)] * 2, 2)


def test_games_are_marked_from_the_checkpoints_record(make_run, capsys):
    run = make_run(games="freeway", held_out="pong", ancestors=["qbert"])
    games = "--games=seen,held_out,Alien,freeway:mode=0,freeway:mode=1"
    assert main(["eval", str(run), games, "--episodes=1", "--env.max_frames=8", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    held_out = [game for game, each in document["games"].items() if each["held_out"]]
    assert held_out == ["pong", "alien", "freeway:mode=1"]
    assert document["games"]["pong"]["human_normalized"] == pytest.approx(20.7 / 35.3)
    counts = {group: each["games"] for group, each in document["aggregate"].items()}
    assert counts == {"all": 4, "seen": 2, "held_out": 2}  # freeway:mode=0 does not count twice

    (kept,) = run.glob("eval/*.json")
    assert json.loads(kept.read_text()) == document
    rows = list(csv.DictReader(kept.with_suffix(".csv").read_text().splitlines()))
    assert [row["game"] for row in rows[:6]] == list(document["games"])
    assert {(row["epsilon"], row["max_frames"]) for row in rows} == {("0.001", "8")}


def test_several_runs_are_seeds_of_one_experiment(make_run, capsys):
    runs = [make_run(f"seed-{seed}", games="asterix", always=seed + 2) for seed in range(3)]
    arguments = [*map(str, runs), "--episodes=1", "--env.max_frames=600", "--random=false"]
    assert main(["eval", *arguments]) == 0
    documents = [json.loads(path.read_text()) for run in runs for path in run.glob("eval/*.json")]
    assert documents == [documents[0]] * 3
    means = documents[0]["games"]["asterix"]["run_means"]
    assert len(set(means)) > 1
    assert documents[0]["games"]["asterix"]["interval"] == statistics.mean_interval(means)
    expected = statistics.aggregate((np.array(means)[:, None] - 210) / (8503.3 - 210))
    assert documents[0]["aggregate"]["seen"] == expected
    assert f"{np.mean(means):.1f} [" in capsys.readouterr().out


def test_all_of_a_runs_checkpoints(make_run, capsys):
    for step, action in (5, 0), (40, 2), (300, 1):
        run = make_run(games=SEEN, step=step, always=action)
    assert main(["eval", str(run), "--all", "--epsilon=0", "--episodes=100", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    curve = [(each["step"], each["games"][SEEN]["mean"]) for each in document["history"]]
    assert curve == [(5, 1), (40, 3), (300, 2)]
    assert document["games"][SEEN]["mean"] == 2
    assert set(document["games"][SEEN]["random"]["returns"]) == {1, 2, 3}


def test_a_result_that_cannot_be_kept_is_still_returned(make_run, tmp_path):
    alone = shutil.copytree(checkpoint.find(make_run(games=SEEN, always=2)), tmp_path / "alone")
    (alone / "eval").touch()
    assert evaluate(alone, episodes=1, epsilon=0)["games"][SEEN]["mean"] == 3


def test_a_bug_in_the_environment_is_named(make_run):
    with pytest.raises(RunError, match="TypeError"):
        evaluate(make_run(games=BROKEN, always=0), episodes=1)
    with pytest.raises(InputError, match="reward of nan"):
        evaluate(make_run(games=paying("Nan-v0", "nan"), always=0), episodes=1)


def test_names_stay_text_in_a_spreadsheet():
    assert results.write_csv([{"game": "-A1", "value": -1.0}]) == "game,value\n'-A1,-1.0\n"


def test_seen_games_alone_choose_the_best_and_it_survives_a_resume(make_checkpoint, tmp_path):
    settings = {"games": SEEN, "held_out": UNSEEN, "eval.period_steps": 100, "eval.epsilon": 0}
    for step, action, best in (100, 1, 100), (200, 0, 100), (300, 2, 300):
        saved = make_checkpoint(step, always=action, **settings)
        periodic = PeriodicEvaluation(saved.config, RunFolder(tmp_path), step - 100)
        assert (periodic.due(step - 1), periodic.due(step)) == (False, True)
        periodic.start(saved)
        row = periodic.finish(wait=True)
        assert (row["eval/step"], row["eval/episodic_return"]) == (step, action + 1)
        assert row[f"eval/held_out/{UNSEEN}"] == 900 - 400 * action
        assert checkpoint.read(tmp_path / "best").counters.steps == best
        assert not periodic.due(step + 99)


def test_training_never_waits_long_for_an_evaluation(make_checkpoint, tmp_path):
    saved = make_checkpoint(always=0, games=ENDLESS, **{"eval.wait_seconds": 0.1})
    periodic = PeriodicEvaluation(saved.config, RunFolder(tmp_path), 0)
    periodic.start(saved)
    assert (periodic.poll(), periodic.due(10**9)) == ({}, False)
    assert (periodic.finish(wait=True), periodic.due(10**9)) == ({}, True)


def test_a_failed_evaluation_does_not_end_training(make_checkpoint, tmp_path):
    saved = make_checkpoint(always=0, games=BROKEN)
    periodic = PeriodicEvaluation(saved.config, RunFolder(tmp_path), 0)
    periodic.start(saved)
    assert (periodic.finish(wait=True), periodic.due(10**9)) == ({}, True)
    assert not (tmp_path / "best").exists()


def test_one_worker_trains_on_two_games_and_keeps_the_best(tmp_path):
    narrow = paying("Narrow-v0", 10, 20)  # the third of the network's actions would raise
    settings = {"eval.period_steps": 2000, "eval.wait_seconds": 300, "wandb.mode": "disabled"}
    train("debug", settings, games=[SEEN, narrow], held_out=UNSEEN, run_dir=tmp_path)
    row = {key: value for each in RunFolder(tmp_path).rows() for key, value in each.items()}
    assert 1 <= row[f"returns/{SEEN}"] <= 3
    assert 10 <= row[f"returns/{narrow}"] <= 20
    seen = [row[f"eval/returns/{game}"] for game in (SEEN, narrow)]
    assert row["eval/episodic_return"] == np.mean(seen) < row[f"eval/held_out/{UNSEEN}"]
    scores = evaluate(tmp_path / "best", games="seen,held_out", episodes=10)["games"]
    assert [each["held_out"] for each in scores.values()] == [False, False, True]
    assert [each["mean"] for each in scores.values()][:2] == seen
    assert len(list(tmp_path.glob("eval/*.json"))) == 1


def test_transfer_sets_four_policies_side_by_side(make_run, tmp_path, capsys):
    cluster = {"learner.device": "cuda", "workers.count": 500}
    run = make_run(games=SEEN, held_out=UNSEEN, always=2, **cluster)
    (recipe := tmp_path / "recipe.yaml").write_text("learner: {lr: 0.03, gamma: 0}")
    command = ["transfer", str(run), "debug", str(recipe), "--episodes=20", "--epsilon=0"]
    assert main([*command, "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    means = {kind: each["mean"] for kind, each in document["games"][UNSEEN].items()}
    assert 100 < means.pop("random") < 900
    assert means == {"zero_shot": 100, "fine_tuned": 900, "scratch": 900}

    tuned, scratch = (
        checkpoint.read(checkpoint.find(path)) for path in sorted(run.glob("transfer/*/*/*-seed-0"))
    )
    assert (tuned.trained_on, scratch.trained_on) == ([SEEN, UNSEEN], [UNSEEN])
    assert tuned.counters.steps == scratch.counters.steps == 2000
    own = {"init_from", "run_dir"}
    assert tuned.config.model_dump(exclude=own) == scratch.config.model_dump(exclude=own)

    assert main(command) == 0
    printed = capsys.readouterr()
    assert printed.err.count("has already reached") == 2
    assert printed.out.split()[:5] == ["game", "random", "zero-shot", "fine-tuned", "scratch"]
