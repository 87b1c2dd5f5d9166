"""Everything that needs Ray is here, so that it starts once."""

import csv
import json
import shutil
import signal
import time

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from distributed_rl import InputError, RunError, evaluate, load_policy, ray_session, report, train
from distributed_rl.cli.main import main
from distributed_rl.evaluation.episode_tasks import Tasks
from distributed_rl.evaluation.periodic import PeriodicEvaluation
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder
from distributed_rl.runs.lookup import find_checkpoint
from tests.made_up import Page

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
LEFT, RIGHT = "tests.toy_envs:Left-v0", "tests.toy_envs:Right-v0"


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

    def afresh(episodes, size):
        shutil.rmtree(run / "eval")
        return evaluate(run, episodes=episodes, epsilon=0.3, batch_size=size)["games"][
            "CartPole-v1"
        ]

    one, five, fewer = afresh(12, 1), afresh(12, 5), afresh(3, 32)
    assert one == five
    assert played(fewer) == played(one)[:3]
    assert len(set(one["returns"])) > 3


def test_a_policy_that_never_moves_ends_at_the_cap(make_run, capsys):
    run = make_run(games="breakout", always=0, **{"env.max_frames": 1202})
    result = evaluate(run, episodes=2, epsilon=0, random=False)["games"]["breakout"]
    assert (played(result), result["capped"]) == ([(0, 301)] * 2, 2)
    assert main(["eval", str(run), "--episodes=2", "--epsilon=0", "--random=false"]) == 0
    assert "cut episodes short: 2 of 2 in breakout" in capsys.readouterr().out


def test_an_environments_own_time_limit_is_no_fault(make_run, capsys):
    run = make_run(games=[LEFT, paying("Unlimited-v0", 1, 1, steps=None)], always=0)
    assert main(["eval", str(run), "--episodes=2", "--env.max_frames=50"]) == 0
    assert capsys.readouterr().out.endswith("cut episodes short: 2 of 2 in Unlimited-v0.\n")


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


def test_each_run_of_a_sweep_is_scored_on_its_own_game(make_run, tmp_path):
    runs = [make_run("s/left", games=LEFT, always=0), make_run("s/right", games=RIGHT, always=1)]
    for given in runs[:1], runs, tmp_path / "s":
        for each in evaluate(given, episodes=3, epsilon=0)["games"].values():
            assert (each["run_means"], each["held_out"]) == ([20], False)
    page = Page(report(tmp_path / "s", out=tmp_path / "r.html"))
    assert [row[:2] for row in page.tables["games-seen"][1:]] == [[LEFT, "20.0"], [RIGHT, "20.0"]]
    assert page.tables["experiments"][1] == ["s", "100", "2", "1", "3"]

    crossed = evaluate(runs, games=[LEFT, RIGHT], episodes=3, epsilon=0)["games"]
    means = {name: (each["mean"], each["held_out"]) for name, each in crossed.items()}
    assert means == dict.fromkeys((LEFT, RIGHT), (20, False)) | {
        f"{game} (held out)": (0, True) for game in (LEFT, RIGHT)
    }
    (kept,) = [f for f in runs[1].glob("eval/*.json") if LEFT in json.loads(f.read_text())["games"]]
    assert json.loads(kept.read_text())["games"][LEFT]["returns"] == [0, 0, 0]


def test_other_settings_and_other_steps_are_never_pooled_as_seeds(make_run, tmp_path):
    make_run("a", games=SEEN, always=0, step=2000)
    make_run("b", games=SEEN, always=1, step=200, seed=1)
    make_run("c", games=SEEN, always=2, step=200, **{"learner.n_step": 1})
    document = evaluate(tmp_path, episodes=1, epsilon=0)
    assert {k: each["games"][SEEN]["run_means"] for k, each in document["experiments"].items()} == {
        "learner.n_step=3, step 2,000": [1],
        "learner.n_step=3, step 200": [2],
        "learner.n_step=1": [3],
    }
    assert [pair["value"] for pair in document["improvement"]] == [1, 1, 1]


def test_an_interrupted_evaluation_resumes_and_more_episodes_extend_it(make_run, monkeypatch):
    run, twin = make_run(games="CartPole-v1"), make_run("twin", games="CartPole-v1")
    settings, poll = {"epsilon": 0.3, "batch_size": 1, "random": False}, Tasks.poll
    file = run / "eval" / "episodes.jsonl"

    def interrupt(tasks, seconds):
        tasks._waiting = iter(())
        while not tasks.done:
            poll(tasks, seconds)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Tasks, "poll", interrupt)
        evaluate(run, episodes=200, **settings)
    before = file.read_text()
    assert 0 < before.count("\n") < 200
    file.write_text(before + '{"step": 100, "wei')  # as a full disk leaves it

    settings["batch_size"] = 32
    resumed, extended = (evaluate(run, episodes=n, **settings) for n in (200, 210))
    whole = evaluate(twin, episodes=210, **settings)["games"]["CartPole-v1"]
    assert played(extended["games"]["CartPole-v1"]) == played(whole)
    assert played(resumed["games"]["CartPole-v1"]) == played(whole)[:200]
    assert file.read_text().startswith(before)
    assert file.read_text().count("\n") == 210 + 1

    monkeypatch.setattr(ray_session, "connect", lambda *_: pytest.fail("it played again"))
    assert evaluate(run, episodes=210, **settings)["games"] == extended["games"]


def test_other_weights_at_the_same_step_are_played_anew(make_run, tmp_path):
    for action in 0, 2:
        run = make_run(games=SEEN, always=action)
        assert evaluate(run, episodes=3 - action, epsilon=0)["games"][SEEN]["mean"] == action + 1
    assert Page(report(run, out=tmp_path / "r.html")).tables["games-seen"][1][1] == "3.00"


def test_random_play_is_shared_by_the_seeds(make_run, tmp_path):
    first, second = (make_run(f"seed-{seed}", games=SEEN, always=0, seed=seed) for seed in (0, 1))
    random = evaluate(first, episodes=20)["games"][SEEN]["random"]
    assert evaluate(tmp_path, episodes=20)["games"][SEEN]["random"] == random
    page = Page(report(second, out=tmp_path / "r.html"))
    assert page.tables["games-seen"][1][2] == f"{random['mean']:.2f}"


def test_all_of_a_runs_checkpoints(make_run, capsys):
    for step, action in (5, 0), (40, 2), (300, 1):
        run = make_run(games=SEEN, step=step, always=action)
    assert main(["eval", str(run), "--all", "--epsilon=0", "--episodes=100", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    curve = [(each["step"], each["games"][SEEN]["mean"]) for each in document["history"]]
    assert curve == [(5, 1), (40, 3), (300, 2)]
    assert document["games"][SEEN]["mean"] == 2
    assert set(document["games"][SEEN]["random"]["returns"]) == {1, 2, 3}


def test_all_checkpoints_line_up_over_the_seeds(make_run, tmp_path, capsys):
    for seed, step, action in (0, 10, 0), (0, 15, 0), (0, 20, 1), (1, 10, 1), (1, 20, 2):
        make_run(f"seed-{seed}", games=SEEN, step=step, always=action, seed=seed)
    history = evaluate(tmp_path, all_checkpoints=True, episodes=1, epsilon=0)["history"]
    curve = [(each["step"], each["games"][SEEN]["run_means"]) for each in history]
    assert curve == [(10, [1, 2]), (15, [1]), (20, [2, 3])]
    assert main(["eval", str(tmp_path), "--all", "--episodes=1", "--epsilon=0"]) == 0
    lines = capsys.readouterr().out.splitlines()[1:4]
    assert [line.split()[:4] for line in lines] == [
        ["10", "2", "1", "1.50"],
        ["15", "1", "1", "1.00"],
        ["20", "2", "1", "2.50"],
    ]


def test_a_result_that_cannot_be_kept_is_still_returned(make_run, tmp_path):
    alone = shutil.copytree(find_checkpoint(make_run(games=SEEN, always=2)), tmp_path / "alone")
    (alone / "eval").touch()
    assert evaluate(alone, episodes=1, epsilon=0)["games"][SEEN]["mean"] == 3


def test_a_checkpoint_that_is_pruned_before_its_turn_is_not_called_damaged(make_run, monkeypatch):
    run, connect = make_run(games=SEEN, always=0), ray_session.connect

    def prune_and_connect(address):
        shutil.rmtree(find_checkpoint(run))
        return connect(address)

    monkeypatch.setattr(ray_session, "connect", prune_and_connect)
    with pytest.raises(InputError, match="keeps only its latest checkpoints"):
        evaluate(run, episodes=1)


def test_a_bug_in_the_environment_is_named(make_run):
    with pytest.raises(RunError, match="TypeError"):
        evaluate(make_run(games=BROKEN, always=0), episodes=1)
    with pytest.raises(InputError, match="reward of nan"):
        evaluate(make_run(games=paying("Nan-v0", "nan"), always=0), episodes=1)


def test_cancelling_spares_a_task_that_has_just_failed_and_ends_one_that_hangs():
    """Without the first, Ray aborts this process within some tens of turns."""
    ray = ray_session.ray

    @ray.remote
    def fail_after(seconds):
        yield
        time.sleep(seconds)
        raise ValueError

    for delay in np.linspace(0, 0.002, 200):
        stream = fail_after.remote(0)
        ray.get(next(stream))
        with pytest.raises(ValueError):
            ray.get(next(stream))
        time.sleep(delay)
        ray_session.cancel([stream.completed()])

    stream = fail_after.remote(1000)
    ray.get(next(stream))
    ray_session.cancel([stream.completed()], force=True)
    with pytest.raises((ray.exceptions.TaskCancelledError, ray.exceptions.WorkerCrashedError)):
        ray.get(stream.completed(), timeout=60)


def periodic(make_run, steps, **settings):
    """Evaluation as a resume finds it, with checkpoints waiting."""
    for step, action in steps:
        run = make_run(step=step, always=action, **{"eval.period_steps": 100}, **settings)
    config = checkpoint.read(find_checkpoint(run)).config
    return PeriodicEvaluation(config, RunFolder(run), step + 1), run


def test_seen_games_alone_choose_the_best_and_it_survives_a_resume(make_run):
    settings = {"games": SEEN, "held_out": UNSEEN, "eval.epsilon": 0}
    for step, action, best in (100, 1, 100), (200, 0, 100), (300, 2, 300):
        evaluation, run = periodic(make_run, [(step - 1, 0), (step, action)], **settings)
        (row,) = evaluation.finish(lambda: None)
        RunFolder(run).append({"global_step": step} | row)
        assert (row["eval/step"], row["eval/episodic_return"]) == (step, action + 1)
        assert row[f"eval/held_out/{UNSEEN}"] == 900 - 400 * action
        assert checkpoint.read(run / "best").counters.steps == best


def test_training_never_waits_for_an_evaluation_and_its_end_only_as_told(make_run):
    evaluation, _ = periodic(make_run, [(100, 0)], games=ENDLESS, **{"eval.wait_seconds": 0.1})
    assert evaluation.poll() == evaluation.finish(lambda: None) == []
    assert len(evaluation.waiting) == 1
    evaluation.close()


def test_a_failed_evaluation_does_not_end_training(make_run):
    evaluation, run = periodic(make_run, [(100, 0), (200, 0)], games=BROKEN)
    assert (evaluation.finish(lambda: None), len(evaluation.waiting)) == ([], 0)
    assert not (run / "best").exists()


def evaluated(run):
    return [row["eval/step"] for row in RunFolder(run).rows() if "eval/step" in row]


def test_every_point_is_evaluated_on_the_weights_of_its_step_across_a_stop(tmp_path):
    settings = {"games": "CartPole-v1", "run_dir": tmp_path, "wandb.mode": "disabled"}
    settings |= {"total_steps": 3100, "log_period_seconds": 0.01, "workers.count": 2}
    settings |= {"eval": {"period_steps": 500, "episodes": 3}}
    settings |= {"checkpoint": {"period_steps": 750, "keep": 2, "period_minutes": 0.002}}

    def stop(row):
        if row["global_step"] > 1500:
            signal.raise_signal(signal.SIGTERM)

    assert train("debug", settings, on_row=stop).stopped_by == "SIGTERM"
    train("debug", settings, {"checkpoint.period_steps": 1000})

    assert evaluated(tmp_path) == [*range(500, 3001, 500), 3100]
    assert "charts/SPS" in RunFolder(tmp_path).rows()[-1]
    kept = {checkpoint.step_of(path): path for path in checkpoint.all_in(tmp_path)}
    assert [step for step in kept if step <= 3000 and step % 250 == 0] in (
        [750, 1500, 2000, 3000],
        [750, 1500, 2250, 3000],  # if the stop came late
    )
    assert len(kept) <= 6
    assert not (kept[750] / "training_state.safetensors").exists()
    logged = {row.get("eval/step"): row for row in RunFolder(tmp_path).rows()}
    for step in 1500, 3000, 3100:
        assert checkpoint.read(kept[step]).counters.updates == (step - 200) // 16
        alone = shutil.copytree(kept[step], tmp_path.parent / f"alone-{step}")
        fresh = evaluate(alone, episodes=3, random=False)["games"]["CartPole-v1"]
        assert logged[step]["eval/returns/CartPole-v1"] == fresh["mean"]


def test_a_finished_run_takes_up_the_evaluations_that_it_lacks(tmp_path):
    settings = {"games": LEFT, "run_dir": tmp_path, "total_steps": 600, "wandb.mode": "disabled"}
    train("debug", settings, {"eval": {"period_steps": 300, "wait_seconds": 0}})
    history = (tmp_path / "metrics.jsonl").read_text()
    assert 600 not in evaluated(tmp_path)
    for _ in range(2):
        train(run_dir=tmp_path, eval={"wait_seconds": None})
        assert evaluated(tmp_path) == [300, 600]
    assert (tmp_path / "metrics.jsonl").read_text().startswith(history)


def test_one_worker_trains_on_two_games_and_keeps_the_best(tmp_path):
    narrow = paying("Narrow-v0", 10, 20)  # the third of the network's actions would raise
    settings = {"eval.period_steps": 2000, "wandb.mode": "disabled"}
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
        checkpoint.read(find_checkpoint(path)) for path in sorted(run.glob("transfer/*/*/*-seed-0"))
    )
    assert (tuned.trained_on, scratch.trained_on) == ([SEEN, UNSEEN], [UNSEEN])
    assert tuned.counters.steps == scratch.counters.steps == 2000
    own = {"init_from", "run_dir"}
    assert tuned.config.model_dump(exclude=own) == scratch.config.model_dump(exclude=own)

    assert main(command) == 0
    printed = capsys.readouterr()
    assert printed.err.count("has already reached") == 2
    assert printed.out.split()[:5] == ["game", "random", "zero-shot", "fine-tuned", "scratch"]
