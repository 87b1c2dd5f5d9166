"""Worker, shard and learner together, on environments with masks, parts and faults."""

import numpy as np
import pytest
import torch

from distributed_rl.agent.learner import Learner
from distributed_rl.agent.shifts import shifted_images
from distributed_rl.agent.user_trunk import inputs_of
from distributed_rl.agent.worker import Unfinished, Worker
from distributed_rl.envs.spec import describe
from distributed_rl.evaluation.play import Episode, Rules, play
from distributed_rl.evaluation.policy import Greedy, Policy
from distributed_rl.replay.batch import take
from distributed_rl.replay.shard import Shard
from distributed_rl.runs.checkpoint import Checkpoint, Counters
from tests.agent.examples import CPU, MUNCHAUSEN
from tests.own_envs import Auction, Counter, Flaky, Robot

SMALL = {
    "network.hidden": 32,
    "learner": {"batch_size": 32, "lr": 3e-3, "n_step": 1, "target_period_updates": 20},
    "learner.precision": "float32",
    "replay.first_priority": "max",
}


def start(config, envs=4, **options):
    torch.manual_seed(0)
    spec = describe(config.games, config.env)
    worker = Worker(config, spec, config.games * envs, np.random.SeedSequence(0), CPU, **options)
    return spec, worker, Shard(config, spec, 4096, CPU)


def fill(worker, shard, rounds, epsilon=1.0, weights=None, envs=4):
    reports = []
    for _ in range(rounds):
        report, segments = worker.collect(np.full(envs, epsilon), 10**9, 0, weights)
        shard.add(segments)
        reports.append(report)
    return reports


def learn(config, updates):
    spec, worker, shard = start(config)
    learner = Learner(config, spec, CPU, shard)
    fill(worker, shard, 3, epsilon=0.7, weights=learner.weights())
    learner.train(updates)
    return Checkpoint(config, spec, Counters(), config.games, learner.weights(), None)


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("source", ["info", "method", "observation"])
def test_only_legal_actions_are_played_and_each_state_keeps_its_mask(configure, source, n_step):
    config = configure(
        SMALL, {"env.kwargs.source": source, "learner.n_step": n_step}, games=Auction
    )
    spec, worker, shard = start(config)
    fill(worker, shard, 3, epsilon=0.5)
    batch = shard.sample(500)
    now, later = (
        each[:, 0].view(torch.float32).argmax(1)
        for each in (batch.observation, batch.next_observation)
    )
    assert np.array_equal(batch.legal, Auction.ALLOWED[now])
    assert np.array_equal(batch.next_legal, Auction.ALLOWED[later])
    played = {*zip(now.tolist(), batch.action.tolist(), strict=True)}
    assert played == {*zip(*Auction.ALLOWED.nonzero(), strict=True)} and spec.actions == 4


@pytest.mark.parametrize(
    "learner",
    [{}, {"double": False}, MUNCHAUSEN | {"munchausen_alpha": 0}],
    ids=["double", "max", "soft"],
)
def test_the_q_values_of_a_masked_task_are_the_exact_ones(configure, learner):
    legal, exact = Auction.ALLOWED == 1, np.zeros((3, 4))
    for _ in range(50):
        values = np.where(legal, exact, -np.inf).max(1)
        exact = np.tile(np.arange(4) + 0.5 * values[np.arange(4) % 3], (3, 1))
    config = configure(SMALL, {"learner": learner | {"gamma": 0.5}}, games=Auction)
    policy = Policy(learn(config, 400))

    q = policy.q_values(np.arange(3), action_mask=Auction.ALLOWED)

    np.testing.assert_allclose(q, np.where(legal, exact, -np.inf), atol=0.15)
    assert [policy(state, action_mask=legal[state]) for state in range(3)] == [1, 3, 2]


def test_an_agent_learns_from_every_part_and_sets_every_switch(configure):
    saved = learn(configure(SMALL, {"learner.lr": 1e-3}, games=Robot), 150)
    episodes = [Episode(saved.config.games[0], seed) for seed in range(16)]
    played = play(episodes, Rules(saved.config.env, saved.spec, 0), Greedy(saved))
    assert [outcome.info for _, outcome in played] == [{"is_success": 1}] * 16
    env, policy = Robot(), Policy(saved)
    for seed in range(8):
        action = policy(env.reset(seed=seed)[0])
        assert action in env.action_space and np.array_equal(action, env.bits)


def test_a_user_s_trunk_gets_the_parts_by_name(configure):
    config = configure(SMALL, {"network.trunk": "tests.agent.examples:ByName"}, games=Robot)
    spec, worker, shard = start(config)
    fill(worker, shard, 1)
    learner = Learner(config, spec, CPU, shard)
    assert np.isfinite(learner.train(1).loss)
    shapes = {"camera": (3, 36, 36), "map": (2, 5, 5), "sensor": (2,)}
    assert learner.online.trunk.module.shapes == shapes


@pytest.mark.parametrize("period", [4, 7, 31, 36])
def test_a_failed_step_leaves_no_trace_in_replay_or_in_the_scores(configure, monkeypatch, period):
    monkeypatch.setattr(Flaky, "calls", 0)
    settings = {"learner.n_step": 3, "learner.gamma": 0.5, "env.frame_stack": 2}
    config = configure(
        SMALL, settings, games=Flaky, env={"kwargs": {"period": period, "length": 3}}
    )
    _, worker, shard = start(config, envs=1)
    reports = fill(worker, shard, 8, envs=1)

    # What a plain loop plays in as many calls: each step as its count, and its episode's last.
    steps, calls, lengths = [], 0, []
    while len(steps) + len(lengths) < 9 * 32:
        length = min(3, period - 1 - calls % period)
        calls += length + (length < 3)
        steps += [(count, length) for count in range(length)]
        lengths.append(length)
    steps = steps[: sum(report.steps for report in reports)]
    batch = shard.sample(20 * len(steps))
    drawn = {key: row for row, key in enumerate(batch.key.tolist())}
    batch = take(batch, torch.tensor([drawn[key] for key in sorted(drawn)]))
    assert batch.observation[..., 0].tolist() == [[max(n - 1, 0), n] for n, _ in steps]
    assert batch.next_observation[..., 0].tolist() == [[end - 1, end] for _, end in steps]
    assert batch.discount.tolist() == [0.5 ** (end - n) * (end < 3) for n, end in steps]
    assert {episode.steps for report in reports for episode in report.episodes} == {3}
    errors = [error for report in reports for error in report.errors]
    assert set(errors) == {"tests.own_envs:Flaky raised ConnectionError: the simulator went away"}
    assert Flaky.calls // period - len(errors) in (0, 1)  # the last may not have been received


def test_an_environment_that_always_fails_is_given_up(configure):
    _, worker, shard = start(configure(SMALL, {"env.kwargs.period": 1}, games=Flaky))
    with pytest.raises(ConnectionError):
        fill(worker, shard, 1)


@pytest.mark.parametrize("overlap", [False, True])
def test_playing_a_tick_at_a_time_or_on_threads_changes_nothing(configure, overlap):
    config, epsilon = configure(SMALL, games="CartPole-v1"), np.full(4, 0.5)
    whole, halting = start(config)[1], start(config, overlap=overlap)[1]
    progress = list(iter(lambda: halting.play(epsilon, seconds=0), None))
    assert progress == [Unfinished(4 * ticks) for ticks in range(1, 33)]
    (ours, cut), (theirs, other) = (w.collect(epsilon, 10**9, 0, None) for w in (halting, whole))
    assert ours.episodes == theirs.episodes != []
    assert all(np.array_equal(cut.columns()[k], v) for k, v in other.columns().items())


def test_an_episode_reports_the_numbers_of_its_last_info(configure):
    _, worker, shard = start(configure(SMALL, {"env.kwargs.length": 1}, games=Counter))
    episodes = fill(worker, shard, 1)[0].episodes
    assert {episode.score for episode in episodes} == {0, 1}
    assert all(episode.info == {"count": 1, "is_success": episode.score} for episode in episodes)


def test_a_shift_moves_the_image_and_no_other_part(configure):
    spec, worker, shard = start(configure(SMALL, games=Robot))
    fill(worker, shard, 1)
    observation = shard.sample(16).observation
    before = inputs_of(observation, spec)
    moved = [inputs_of(shifted_images(observation, spec, 3), spec) for _ in range(5)]
    assert any(not torch.equal(after["camera"], before["camera"]) for after in moved)
    for after in moved:
        assert torch.equal(after["camera"].sum((2, 3)), before["camera"].sum((2, 3)))
        assert all(torch.equal(after[name], before[name]) for name in ("map", "sensor"))
