import random
from fractions import Fraction

import pytest

from distributed_rl.runs.checkpoint import Counters
from distributed_rl.training.rate_limiter import RateLimiter


@pytest.fixture
def limiter(configure):
    """An update for every 4 steps after the first 100."""
    settings = {"learner.batch_size": 8, "replay.samples_per_step": 2, "replay.min_steps": 100}
    return RateLimiter(configure(settings), Counters())


def play(limiter, steps):
    limiter.commit(limiter.reserve_steps(steps, 10**9), steps)


def test_only_steps_after_the_warm_up_earn_updates(limiter):
    play(limiter, 90)
    assert limiter.reserve_updates(5) is None
    play(limiter, 23)
    assert (limiter.updates_due, limiter.pending_steps) == (3, 13)
    assert [limiter.reserve_updates(2).updates for _ in range(2)] == [2, 1]
    assert limiter.reserve_updates(2) is None


def test_tickets_never_pass_the_limit_and_unused_steps_come_back(limiter):
    first, second = (limiter.reserve_steps(60, limit=100) for _ in range(2))
    assert (first.steps, second.steps, limiter.reserve_steps(1, 100)) == (60, 40, None)
    limiter.commit(first, 55)
    limiter.cancel(second)
    assert (limiter.steps, limiter.reserve_steps(60, 100).steps) == (55, 45)


def test_a_ticket_counts_once(limiter):
    limiter.commit(reservation := limiter.reserve_steps(10, 100), 10)
    with pytest.raises(KeyError):
        limiter.commit(reservation, 10)
    assert limiter.steps == 10


def test_workers_wait_only_for_a_learner_that_can_learn(limiter):
    play(limiter, 200)
    assert limiter.is_ahead(round_steps=40, learning=True)
    assert not limiter.is_ahead(round_steps=40, learning=False)
    limiter.commit(limiter.reserve_updates(12))
    assert not limiter.is_ahead(round_steps=40, learning=True)


def test_lost_updates_are_due_again_and_a_refill_earns_none(limiter):
    play(limiter, 140)
    limiter.commit(limiter.reserve_updates(10))
    limiter.roll_back(4)
    limiter.replay_holds(30)
    play(limiter, 78)
    assert (limiter.updates, limiter.updates_due) == (4, 6 + 2)


@pytest.mark.parametrize("ratio", ["0.1", "0.8", "8", "33.3"])
def test_the_ratio_is_exact_over_a_long_run_with_resumes(configure, ratio):
    config, rng = configure({"replay.samples_per_step": ratio}), random.Random(0)
    limiter = RateLimiter(config, Counters())
    for _ in range(300):
        play(limiter, rng.randrange(1, 3_000_000))
        if reservation := limiter.reserve_updates(rng.randrange(10**6)):
            limiter.commit(reservation)
        saved = Counters(limiter.steps, limiter.updates, pending_steps=limiter.pending_steps)
        limiter = RateLimiter(config, saved)
        limiter.replay_holds(10**6)
        earned = (limiter.steps - 20_000) * Fraction(ratio) // 256
        assert limiter.updates + limiter.updates_due == earned
