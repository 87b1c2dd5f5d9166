"""Drawn sequences, against a replay that keeps each environment's ticks in one list."""

import numpy as np
import pytest
import torch
from scipy import stats

from distributed_rl.envs.spec import Spec
from distributed_rl.replay import packing
from distributed_rl.replay.batch import to_numpy
from distributed_rl.replay.segments import ACTION_MASK, MIN_PRIORITY
from distributed_rl.replay.sequences import SequenceShard, SequenceWriter
from tests.agent.examples import CPU, fed

UNITS = 2


def settings(configure, steps, period, burn_in, slots, n_step=2, exponent=0):
    replay = {"sequence_steps": steps, "sequence_period_steps": period, "burn_in_steps": burn_in}
    return configure(
        {"replay": replay | {"segment_steps": slots, "priority_exponent": exponent}},
        learner={"n_step": n_step, "gamma": 0.9, "batch_size": steps},
        network={"memory": "lstm", "hidden": UNITS},
    )


def play(rng, config, spec, envs, rounds, end_chance, failure_chance=0):
    """The segments, and each environment's ticks."""
    legal = rng.random((envs, spec.actions)) < 0.7
    writer, cuts, history = SequenceWriter(config, spec, legal), [], []
    last, action = np.ones(envs, bool), np.zeros(envs, np.int32)
    while len(cuts) < rounds:
        failed = ~last & (rng.random(envs) < failure_chance)
        writer.abandon(np.flatnonzero(failed))
        first = last | failed
        last = ~first & (rng.random(envs) < end_chance)
        terminal = ~first & (rng.random(envs) < np.where(last, 0.5, 0.05))  # else: a lost life
        frame = rng.integers(0, 256, (envs, *spec.frame_shape), np.uint8)
        reward = np.where(first, 0, rng.normal(size=envs)).astype(np.float32)
        state = rng.normal(size=(envs, 2, UNITS)).astype(np.float32)
        facts = {"previous_action": action, "raw_reward": 3 * reward, "state": state}
        if not spec.atari:
            facts[ACTION_MASK] = legal & (rng.random(legal.shape) < 0.7)
        writer.observe(frame, reward, terminal, last, **facts)
        action = rng.integers(spec.actions, size=envs).astype(np.int32)
        q = rng.normal(size=(envs, spec.actions))
        writer.act(action, q)
        tick = {"frame": frame, "reward": reward, "terminal": terminal, "first": first, "q": q}
        history.append({ACTION_MASK: legal, **facts, **tick, "action": action, "last": last})
        if writer.full:
            cuts.append(writer.cut())
    return cuts, [[{k: v[env] for k, v in tick.items()} for tick in history] for env in range(envs)]


def stack_at(ticks, time, stack):
    frames = [ticks[time]["frame"]]
    while len(frames) < stack and not ticks[time]["first"]:
        time -= 1
        frames.insert(0, ticks[time]["frame"])
    return np.array([0 * frames[0]] * (stack - len(frames)) + frames)


def step_at(ticks, time, n_step):
    """The n-step reward, the discount and the later time; None if no step starts here."""
    end, total, discount = time, 0.0, 1.0
    while end < time + n_step and not (ticks[end]["last"] or ticks[end + 1]["first"]) and discount:
        end += 1
        total += discount * ticks[end]["reward"]
        discount *= 0.9 * (not ticks[end]["terminal"])
    return (total, discount, end) if end > time else None


def locate(key, config, envs):
    """The environment of a draw, and the time at which its sequence's first step is."""
    serial, slot = divmod(int(key), config.segment_steps)
    period, steps = config.replay.sequence_period, config.replay.sequence_steps
    start = min(slot // period * period, config.segment_steps - steps)
    return serial % envs, serial // envs * config.segment_steps + start


@pytest.mark.parametrize("seed", range(24))
def test_every_sequence_equals_the_naive_replays(configure, seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    steps, burn_in, slots, n_step, envs, kept = rng.integers(
        [1, 0, 1, 1, 1, 3], [7, 9, 12, 5, 4, 7]
    ).tolist()
    config = settings(configure, steps, int(rng.integers(steps)) + 1, burn_in, slots, n_step)
    spec = Spec((1, 3, 16), int(rng.integers(1, 5)), 3, atari=seed % 3 == 0)
    cuts, ticks_of = play(rng, config, spec, envs, 9, rng.choice([0.03, 0.3, 1]), 0.1 * (seed % 3))
    shard = SequenceShard(config, spec, kept * config.segment_steps, CPU, packed=seed % 2 == 1)

    checked = 0
    for count, segments in enumerate(cuts[:-1], 1):
        if seed % 4 > 1:
            segments = segments._replace(frames=packing.pack(segments.frames, spec))
        if not (status := shard.add(segments)).steps:
            continue
        drawn = to_numpy(fed([to_numpy(shard.sample(status.steps))]))
        assert drawn.key.min() // config.segment_steps >= count * envs - kept
        for row in map(drawn._make, zip(*drawn, strict=True)):
            env, start = locate(row.key, config, envs)
            ticks, checked = ticks_of[env], checked + 1
            if start >= burn_in:  # otherwise the first tick of all clears it
                assert np.array_equal(row.state, ticks[start - burn_in]["state"])
            for place, time in enumerate(range(start - burn_in, start + steps + n_step)):
                if time >= 0:
                    tick = ticks[time]
                    assert np.array_equal(row.observation[place], stack_at(ticks, time, spec.stack))
                    assert np.array_equal(row.legal[place], tick[ACTION_MASK])
                    assert row.first[place] == tick["first"]
                    assert row.previous_action[place] == tick["previous_action"]
                    assert row.previous_reward[place] == tick["raw_reward"]
            for place in range(steps):
                step = step_at(ticks, start + place, n_step)
                assert row.is_step[place] == bool(step)
                if step:
                    ours = row.reward[place], row.discount[place], start + row.later[place]
                    assert ours == pytest.approx(step, abs=1e-5)
                    assert row.action[place] == ticks[start + place]["action"]
    assert checked


def test_a_first_priority_mixes_the_largest_and_the_mean_error_of_the_sequence(configure):
    config, spec = settings(configure, 4, 2, 3, 8, exponent=1), Spec((1, 3, 16), 2, 3, atari=True)
    cuts, ticks_of = play(np.random.default_rng(0), config, spec, 3, 5, 0.2)
    for serial, priorities in enumerate(np.concatenate([cut.priority for cut in cuts[:-1]])):
        for slot in np.flatnonzero(priorities):
            env, start = locate(serial * 8 + slot, config, 3)
            ticks, errors = ticks_of[env], []
            for time in range(start, start + 4):
                if step := step_at(ticks, time, 2):
                    target = step[0] + step[1] * ticks[step[2]]["q"].max()
                    errors.append(abs(target - ticks[time]["q"][ticks[time]["action"]]))
            expected = 0.9 * max(errors) + 0.1 * np.mean(errors) + MIN_PRIORITY
            assert priorities[slot] == pytest.approx(expected, abs=1e-5)


def test_a_new_priority_reaches_its_own_sequences_steps_alone_and_steers_the_draws(configure):
    config, spec = settings(configure, 4, 2, 3, 8, exponent=1), Spec((1, 3, 16), 2, 3, atari=True)
    torch.manual_seed(0)
    [segments], _ = play(np.random.default_rng(1), config, spec, 5, 1, 0.2)
    shard = SequenceShard(config, spec, 40, CPU)
    shard.add(segments)
    expected = segments.priority.ravel().copy()
    keys = np.flatnonzero(expected)
    for number, key in enumerate(keys[::7]):
        shard.set_errors(torch.tensor([key]), torch.tensor([number + 5.0]))
        expected[[k for k in keys if locate(k, config, 5) == locate(key, config, 5)]] = number + 5
    np.testing.assert_allclose(shard.numbered_priorities()[1].ravel(), expected, atol=1e-4)
    seen = np.bincount(shard.sample(5000).key, minlength=40)[keys]
    shares = expected[keys].astype(float) / expected[keys].astype(float).sum()
    assert stats.chisquare(seen, 5000 * shares).pvalue > 0.01
