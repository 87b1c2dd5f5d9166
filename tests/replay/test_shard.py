"""The writer and the shard together, against a replay that stores every transition whole."""

import numpy as np
import pytest
import torch
from scipy import stats

from distributed_rl.envs.observations import Part
from distributed_rl.envs.spec import Spec, describe
from distributed_rl.replay import packing
from distributed_rl.replay.batch import split_draws, to_numpy
from distributed_rl.replay.segments import ACTION_MASK, MIN_PRIORITY, Segments, SegmentWriter
from distributed_rl.replay.shard import Shard
from tests.agent.examples import fed

CPU = torch.device("cpu")


def play(rng, spec, config, envs, rounds, end_chance, masked=False, failure_chance=0):
    """Random episodes. Returns the segments, and the naive transitions by their frame's number."""
    n_step, gamma = config.learner.n_step, config.learner.gamma
    legal = rng.random((envs, spec.actions)) < 0.7
    writer = SegmentWriter(spec, legal, config.segment_steps, n_step, gamma)
    episodes, current = [], [None] * envs
    last, number, cuts = np.ones(envs, bool), 0, []
    while len(cuts) < rounds:
        failed = ~last & (rng.random(envs) < failure_chance) if failure_chance else last & False
        writer.abandon(np.flatnonzero(failed))
        fresh = last | failed
        frames = rng.integers(0, rng.choice([2, 256]), (envs, *spec.frame_shape), np.uint8)
        reward = np.where(fresh, 0, rng.normal(size=envs))
        last = ~fresh & (rng.random(envs) < end_chance)
        terminal = ~fresh & (rng.random(envs) < np.where(last, 0.5, 0.05))  # else: a lost life
        for env in range(envs):
            number += 1
            frames[env].flat[:4] = list(number.to_bytes(4, "little"))
        facts = {ACTION_MASK: legal & (rng.random(legal.shape) < 0.7)} if masked else {}
        observation = writer.observe(frames, reward, terminal, last, **facts)
        action, q = rng.integers(spec.actions, size=envs), rng.normal(size=(envs, spec.actions))
        writer.act(action, q)
        for env in range(envs):
            if fresh[env]:
                current[env] = []
                episodes.append(current[env])
            current[env].append(
                {"frame": frames[env], "reward": reward[env], "terminal": terminal[env]}
                | {"action": action[env], "q": q[env], "seen": observation[env]}
                | {"legal": facts.get(ACTION_MASK, legal)[env]}
            )
        if writer.full:
            cuts.append(writer.cut())

    naive = {}
    for ticks in episodes:
        padded = [np.zeros_like(ticks[0]["frame"])] * (spec.stack - 1) + [t["frame"] for t in ticks]
        for t, tick in enumerate(ticks[:-1]):
            total, end, discount = 0.0, t, 1.0
            while end < min(t + n_step, len(ticks) - 1) and (
                end == t or not ticks[end]["terminal"]
            ):
                end += 1
                total += discount * ticks[end]["reward"]
                discount *= gamma
            discount *= not ticks[end]["terminal"]
            assert np.array_equal(tick["seen"], padded[t : t + spec.stack])
            naive[number_of(tick["frame"])] = {
                "observation": tick["seen"],
                "action": tick["action"],
                "reward": total,
                "discount": discount,
                "next_observation": np.array(padded[end : end + spec.stack]),
                "legal": tick["legal"],
                "next_legal": ticks[end]["legal"],
                "error": total + discount * ticks[end]["q"].max() - tick["q"][tick["action"]],
            }
    return cuts, naive


def number_of(frame):
    return int.from_bytes(bytes(np.ravel(np.asarray(frame))[:4]), "little")


def small(configure, **overrides):
    config = configure({"replay.segment_steps": 4, "replay.priority_exponent": 1} | overrides)
    return config, Spec((1, 3, 16), 2, 3, atari=False)


@pytest.mark.parametrize("seed", range(30))
def test_every_sample_equals_the_naive_replays(configure, seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    slots, envs, kept = (int(x) for x in rng.integers([1, 1, 3], [9, 4, 9]))
    config = configure(
        {"learner.n_step": int(rng.integers(1, 7)), "learner.gamma": 0.9},
        {"replay.segment_steps": slots, "replay.priority_exponent": 0},
    )
    spec = Spec((1, 3, 16), int(rng.integers(1, 5)), 3, atari=seed % 3 == 0)
    if seed % 3 == 2:
        parts = (Part("speed", "vector", (2,), "float32"), Part("eye", "image", (1, 4, 9), "uint8"))
        spec = Spec((44,), spec.stack, 3, atari=False, parts=parts)
    faults = {} if spec.atari else {"masked": seed % 5 > 0, "failure_chance": 0.1}
    cuts, naive = play(rng, spec, config, envs, 25, rng.choice([0.03, 0.3, 1.0]), **faults)
    shard = Shard(config, spec, kept * slots, CPU, packed=seed % 2 == 1)

    for count, segments in enumerate(cuts, 1):
        if seed % 4 > 1:
            segments = segments._replace(frames=packing.pack(segments.frames, spec))
        status = shard.add(segments)
        # Frames are numbered tick by tick, so a segment's steps are known without looking at it.
        expected = {
            number
            for serial in range(max(0, count * envs - kept), count * envs)
            for slot in range(slots)
            if (number := (serial // envs * slots + slot) * envs + serial % envs + 1) in naive
        }
        assert status.steps == len(expected)
        if not expected:
            continue
        batch = fed([to_numpy(shard.sample(3 * len(expected)))])
        numbers = [number_of(stack[-1]) for stack in batch.observation]
        assert set(numbers) == expected
        for field in set(batch._fields) - {"probability", "key"}:
            truth = np.array([naive[number][field] for number in numbers], float)
            np.testing.assert_allclose(getattr(batch, field).numpy(), truth, atol=1e-5)


def test_first_priorities_are_the_td_errors_that_the_worker_saw(configure):
    config, spec = small(configure)
    cuts, naive = play(np.random.default_rng(0), spec, config, 3, 5, 0.2)
    for segments in cuts:
        for segment, slot in zip(*segments.priority.nonzero(), strict=True):
            number = number_of(segments.frames[segment, segments.stacks[segment, slot, 0, -1]])
            expected = abs(naive[number]["error"]) + MIN_PRIORITY
            assert segments.priority[segment, slot] == pytest.approx(expected, abs=1e-5)


def test_draws_follow_priorities_across_unequal_shards(configure):
    config, spec = small(configure, **{"replay.priority_exponent": 0.5})
    rng = np.random.default_rng(1)
    torch.manual_seed(1)
    cuts, naive = play(rng, spec, config, 2, 6, 0.1)
    shards = [Shard(config, spec, 64, CPU, packed=True) for _ in range(2)]
    mass = {}
    for turn, segments in enumerate(cuts):
        scale = 25 if turn == 0 else 1  # a small shard of high priorities, and a large one of low
        shards[turn > 0].add(segments._replace(priority=segments.priority * scale))
        for segment, slot in zip(*segments.priority.nonzero(), strict=True):
            number = number_of(segments.frames[segment, slot + spec.stack - 1])
            mass[number] = (abs(naive[number]["error"]) * scale) ** 0.5

    counts, shares = split_draws(20_000, [shard.status().mass for shard in shards], rng)
    parts = [to_numpy(s.sample(c, p)) for s, c, p in zip(shards, counts, shares, strict=True)]
    batch = fed(parts)
    numbers = [number_of(stack[-1]) for stack in batch.observation.numpy()]
    truth = {number: value / sum(mass.values()) for number, value in mass.items()}
    np.testing.assert_allclose(batch.probability, [truth[n] for n in numbers], rtol=1e-3)
    seen = [numbers.count(number) for number in truth]
    assert stats.chisquare(seen, np.array(list(truth.values())) * 20_000).pvalue > 0.01


def test_a_late_priority_for_an_overwritten_slot_is_dropped(configure):
    config, spec = small(configure)
    cuts, _ = play(np.random.default_rng(2), spec, config, 1, 3, 0)
    shard = Shard(config, spec, 8, CPU)
    shard.add(cuts[0]), shard.add(cuts[1])
    shard.add(cuts[2])  # evicts the first, whose keys are 0 to 3
    status = shard.set_late_errors((np.arange(8), np.full(8, 100, np.float32)))
    assert status.mass == pytest.approx(400 + cuts[2].priority.sum(), rel=1e-4)


def test_wild_priorities_never_draw_an_empty_slot_or_drift(configure):
    config, spec = small(configure)
    rng = np.random.default_rng(3)
    cuts, naive = play(rng, spec, config, 3, 2, 0.5)
    shard = Shard(config, spec, 1000, CPU)
    steps = sum(shard.add(segments) and segments.steps for segments in cuts)
    for _ in range(200):
        batch = shard.sample(16)
        assert all(number_of(stack[-1]) in naive for stack in batch.observation)
        assert ((batch.probability > 0) & (batch.probability <= 1)).all()
        errors = rng.choice([0, 1e-30, 1, 1e30, np.nan, np.inf], 16)
        shard.set_errors(batch.key, torch.tensor(errors, dtype=torch.float32))
    assert shard.priorities.mass.count_nonzero() == steps
    assert torch.equal(shard.priorities.segment_mass, shard.priorities.mass.sum(1))


def test_new_steps_can_take_the_largest_priority_so_far(configure):
    config, spec = small(configure)
    cuts, _ = play(np.random.default_rng(4), spec, config, 1, 2, 0)
    shard = Shard(config, spec, 8, CPU)
    shard.add(cuts[0])
    before = shard.set_late_errors((np.array([0]), np.array([50], np.float32))).mass
    after = shard.add(cuts[1]._replace(priority=np.full((1, 4), np.inf, np.float32))).mass
    assert after - before == pytest.approx(200)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("exponent", [0, 0.5])
def test_numbered_priorities_rebuild_the_shard(configure, packed, exponent):
    config, spec = small(configure, **{"replay.priority_exponent": exponent})
    cuts, _ = play(np.random.default_rng(5), spec, config, 2, 7, 0.2)
    shard, copy = Shard(config, spec, 20, CPU, packed), Shard(config, spec, 20, CPU, not packed)
    for turn, segments in enumerate(cuts):
        shard.add(segments, [100 + 2 * turn, 101 + 2 * turn])
    shard.set_errors(shard.sample(8).key, torch.arange(8.0))
    numbers, priorities = shard.numbered_priorities()
    assert sorted(numbers) == list(range(109, 114))
    copy.add(Segments.join(cuts).take(numbers - 100)._replace(priority=priorities))
    assert copy.status().steps == shard.status().steps
    assert copy.status().mass == pytest.approx(shard.status().mass, rel=1e-4)


@pytest.mark.parametrize("n_step", [1, 3, 5, 20])
def test_an_atari_step_takes_at_most_8500_bytes(configure, n_step):
    config = configure({"learner.n_step": n_step})
    shard = Shard(config, describe(["pong"], config.env), 100 * config.segment_steps, CPU)
    held = [*vars(shard).values(), *shard._columns.values(), *vars(shard.priorities).values()]
    total = sum(part.nbytes for part in held if hasattr(part, "nbytes"))
    assert 7056 < total / (100 * config.segment_steps) <= 8500


@pytest.mark.parametrize("shape", [(1, 84, 84), (3, 210, 160)])
def test_packing_is_lossless_for_plain_and_noisy_frames(shape):
    spec = Spec(shape, 1, 2, atari=False)
    frames = np.random.default_rng(0).integers(0, 256, (2, 3, *shape), np.uint8)
    frames[0] = 7
    packed = packing.from_arrays(*packing.to_arrays(packing.pack(frames, spec)))
    assert len(packed[0, 0]) < spec.frame_bytes / 20
    assert np.array_equal(packing.unpack(packed[::-1], spec), frames[::-1])
