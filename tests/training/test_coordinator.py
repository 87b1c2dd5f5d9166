"""The driver's logic, on the simulated fleet."""

import collections
import random

import pytest

from distributed_rl.errors import RunError
from distributed_rl.training.fleet import Fault
from tests.training.simulation import (
    DIED,
    FAULTS,
    DriverKilled,
    Simulation,
    random_settings,
    simulate,
    updates_earned,
)

NCCL = Fault("died", "raised RuntimeError('NCCL error: unhandled system error')", "its traceback")


@pytest.fixture
def simulation(configure):
    """The default settings, on one machine of two cores."""

    def build(*settings, **options):
        config = configure({"games": "CartPole-v1", "total_steps": 200_000}, *settings)
        built = Simulation(config, [2], **options)
        built.speed = dict.fromkeys(built.speed, 3)
        return built

    return build


def crash(kind, method, fault):
    return lambda actor, called: fault if (actor.kind, called) == (kind, method) else None


def kill(simulation, kind):
    [process] = [p for p in simulation.processes.values() if p.actor.kind == kind]
    simulation.end(process)


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_schedules_of_faults_break_no_invariant(first):
    injected = sum(map(simulate, range(first, first + 20)), collections.Counter())
    assert len(injected.keys() & FAULTS) > 5


@pytest.mark.parametrize("seed", range(15))
def test_in_lockstep_no_delay_or_pause_changes_what_is_learned(seed):
    config, cores = random_settings(random.Random(1000 + seed))
    faults, results = (
        ["pause_driver", "pause_everything", "fill_disk"],
        collections.defaultdict(set),
    )
    for deterministic in True, False:
        for timing in range(3):
            changed = config.model_copy(update={"deterministic": deterministic})
            run = Simulation(changed, [sum(cores)], timing, faults * timing, mean_gap=30)
            run.unfinished_chance = 0.1 * timing
            run.run()
            counters, snapshot = run.disk.checkpoint
            results[deterministic].add((snapshot.network["history"], *counters.recent_returns))
    assert (len(results[True]), len(results[False])) == (1, 3)


def test_in_lockstep_playing_and_learning_overlap(simulation):
    run = simulation({"deterministic": True, "workers.count": 1})
    seconds = collections.Counter()
    timed = run.duration

    def duration(call, arguments):
        seconds[call.method] += (taken := timed(call, arguments))
        return taken

    run.duration, run.speed["collect"] = duration, 3.3
    run.run()
    assert min(seconds["collect"], seconds["train"]) > 0.6 * run.time


@pytest.mark.parametrize(
    "fault", [DIED, NCCL, Fault("raised", "raised MemoryError()", "its traceback")]
)
@pytest.mark.parametrize(
    "settings", [{}, {"checkpoint.save_replay": False}, {"total_steps": 21_000}]
)
def test_a_learner_that_never_makes_an_update_ends_the_run_soon_with_the_cause(
    simulation, fault, settings
):
    run = simulation(settings)
    run.speed["collect"] = 30  # refilling replay takes minutes
    run.crash = crash("learner", "train", fault)
    with pytest.raises(RunError) as error:
        run.run()
    assert fault.summary in str(error.value) and fault.details in str(error.value)
    assert run.driver.counters().restarts["learner"] <= 6


def test_a_resumed_run_whose_learner_only_fails_does_not_succeed_at_its_time_limit(simulation):
    first = simulation({"total_steps": 30_000})
    first.run()
    second = simulation({"max_minutes": 0.2}, disk=first.disk)
    second.crash = crash("learner", "train", DIED)
    with pytest.raises(RunError, match="max_minutes, but no update has been made: learner 0 was"):
        second.run()


def test_a_time_limit_within_the_warm_up_is_no_success_and_keeps_the_steps(simulation):
    run = simulation({"max_minutes": 0.15})
    with pytest.raises(RunError, match="no update has been made"):
        run.run()
    assert 0 < run.disk.checkpoint[0].steps < 20_000


def test_failures_with_progress_between_them_never_end_a_run(simulation):
    run = simulation()
    for second in range(30, 330, 20):
        for kind in "worker", "learner":
            run.after(second, lambda kind=kind: run.driver.counters().steps and kill(run, kind))
    assert run.run() == "total_steps"
    assert min(run.driver.counters().restarts.values()) > 6


def test_a_learner_lost_before_any_checkpoint_costs_seconds_and_says_so(simulation, caplog):
    run, seen = simulation(), {}

    def strike():
        seen["before"], seen["checkpoint"] = run.driver.counters(), run.disk.checkpoint[0]
        kill(run, "learner")

    def look():
        [seen["learner"]] = [p for p in run.processes.values() if p.actor.kind == "learner"]
        seen["replay"] = seen["learner"].steps

    run.after(40, strike)
    run.after(50, look)
    run.run()
    [message] = [each for each in caplog.messages if "made since then" in each]
    kept = int(message.split()[5].strip(";").replace(",", ""))
    assert seen["checkpoint"].steps == 0 and seen["replay"] >= seen["before"].steps
    assert 0 < seen["before"].updates - kept <= 6 / 0.03 and kept > 0  # an update takes 0.03 s
    assert run.disk.checkpoint[0].updates == updates_earned(run.config, 200_000)


@pytest.mark.parametrize("second", [70, 101, 134])
def test_a_killed_driver_loses_under_a_minute_and_resumes_with_replay(simulation, second, caplog):
    first = simulation()
    first.after(second, first.kill_driver)
    with pytest.raises(DriverKilled):
        first.run()
    assert first.time - first.disk.checkpoint[0].seconds < 60
    simulation(disk=first.disk).run()
    assert first.disk.checkpoint[0].updates == updates_earned(first.config, 200_000)
    assert "refilling" not in caplog.text


@pytest.mark.parametrize("second", [1, 4, 30])
def test_a_pause_of_everything_counts_against_nobody(simulation, second):
    run = simulation({"total_steps": 50_000})
    run.after(second, lambda: run.pause_everything(1000))
    assert run.run() == "total_steps"
    assert not run.driver.counters().restarts


def test_a_full_disk_is_warned_of_once_and_tried_again_while_training_goes_on(simulation, caplog):
    run, seen = simulation(), []
    run.after(10, lambda: run.fill_disk(100))
    for second in 45, 109, 120:
        run.after(second, lambda: seen.append((run.driver.counters(), run.disk.checkpoint[0])))
    assert run.run() == "total_steps"
    (early, _), (late, unsaved), (_, saved) = seen
    assert unsaved.steps == 0 < early.updates < late.updates <= saved.updates
    assert caplog.text.count("No space left on device") == 1


def test_a_disk_that_stays_full_at_the_end_is_a_failure(simulation):
    run = simulation({"total_steps": 30_000})
    run.disk_is_full = True
    with pytest.raises(RunError, match="cannot save the run: No space left on device"):
        run.run()


def test_a_learner_lost_as_the_last_checkpoint_is_taken_is_replaced(simulation):
    run = simulation({"total_steps": 30_000})

    def at_the_end(actor, method):
        counters = run.driver.counters()
        is_last = method == "snapshot" and counters.is_complete(run.config)
        return DIED if is_last and not counters.restarts else None

    run.crash = at_the_end
    assert run.run() == "total_steps"
    assert run.driver.counters().restarts == {"learner": 1}


def test_workers_wait_for_a_slow_disk(simulation):
    run = simulation({"total_steps": 100_000})
    run.storage.frozen, backlog = True, []
    run.after(200, lambda: (backlog.append(len(run.storage.inbox)), run.boot(run.storage)))
    assert run.run() == "total_steps"
    assert 10 < backlog[0] < 25


def test_each_milestone_is_saved_with_exactly_its_updates_despite_a_loss(simulation):
    run = simulation({"checkpoint.period_steps": 30_000})
    run.after(60, lambda: kill(run, "learner"))
    run.run()
    steps = range(30_000, 200_000, 30_000)
    assert run.disk.milestones == [(step, updates_earned(run.config, step)) for step in steps]


def test_no_two_lives_of_an_actor_share_a_seed(simulation):
    seeds, disk = [], None
    for total in 30_000, 60_000:
        run = simulation({"total_steps": total, "workers.count": 2}, disk=disk)
        start, disk = run.start, run.disk
        run.start = lambda actor, start=start: (seeds.append(actor.seed), start(actor))
        run.after(8, lambda run=run: kill(run, "learner"))
        run.run()
    assert len({seed.generate_state(1)[0] for seed in seeds}) == len(seeds) == 8


def test_a_worker_that_takes_many_timeouts_over_a_segment_is_not_taken_for_dead(simulation):
    settings = {"total_steps": 6000, "replay.min_steps": 1000, "cluster.call_timeout_seconds": 15}
    slow = simulation(settings)
    slow.unfinished_chance = 0.99
    assert slow.run() == "total_steps"
    assert slow.time > 3 * 15 and not slow.driver.counters().restarts
