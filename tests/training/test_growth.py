"""A cluster that grows, on the simulated fleet."""

import collections

import pytest

from distributed_rl.errors import InputError
from tests.training.simulation import Simulation, updates_earned

SHARDS = {"replay.placement": "actors", "replay.shards": 4, "workers.count": 1}


@pytest.fixture
def simulation(configure):
    def build(*settings, seed=0, collect=3, train=3):
        small = {"workers.envs": 8, "replay.min_steps": 1000, "replay.samples_per_step": 2}
        config = configure({"games": "CartPole-v1", "total_steps": 60_000}, small, *settings)
        built = Simulation(config, [2], seed)
        built.speed = {"collect": collect, "train": train, "disk": 1}
        return built

    return build


def running(run, kind):
    return [process for process in run.processes.values() if process.actor.kind == kind]


def shards_by_node(run):
    return sorted(collections.Counter(shard.node for shard in running(run, "shard")).values())


@pytest.mark.parametrize(("joining", "expected"), [(1, [2, 2]), (2, [1, 1, 2]), (5, [1, 1, 1, 1])])
def test_shards_move_to_nodes_that_join_with_every_step(simulation, joining, expected):
    run = simulation(SHARDS)
    for _ in range(joining):
        run.after(20, run.join_node)
    run.run()
    assert shards_by_node(run) == expected
    assert sum(shard.steps for shard in running(run, "shard")) == 60_000
    counters = run.driver.counters()
    assert not counters.restarts and counters.updates == updates_earned(run.config, 60_000)


@pytest.mark.parametrize("why", ["unsaved", "full disk", "deterministic", "no memory"])
def test_shards_stay_where_a_move_would_lose_something(simulation, why):
    settings = {"checkpoint.save_replay": why != "unsaved", "deterministic": why == "deterministic"}
    run = simulation(SHARDS, settings)
    run.after(20, run.join_node)
    if why == "full disk":
        run.fill_disk(200)
    if why == "no memory":
        nodes = run.nodes
        run.nodes = lambda: [nodes()[0], *(node._replace(memory=1e3) for node in nodes()[1:])]
    seen = []
    run.after(190, lambda: seen.append(shards_by_node(run)))
    run.run()
    assert seen == [[4]]


@pytest.mark.parametrize("lost", [[0], [-1], [0, -2], [-2, 0]])
def test_a_shard_or_its_successor_may_be_lost_during_a_move(simulation, lost):
    run = simulation(SHARDS)
    run.after(20, run.join_node)

    def lose():
        shards = running(run, "shard")
        assert len(shards) == 6
        for place in lost:
            run.end(shards[place])

    run.after(70, lose)
    run.run()
    assert shards_by_node(run) == [2, 2]
    assert sum(shard.steps for shard in running(run, "shard")) == 60_000


def test_workers_are_added_until_the_learner_sets_the_pace(simulation):
    def finished(most):
        settings = {"cluster.autoscale_workers": most, "total_steps": 150_000}
        run = simulation(settings, collect=10, train=5)
        run.launch_seconds = 20
        run.run()
        return len(run.driver._workers.plans), run.time

    (fixed, slow), (capped, _), (free, quick) = map(finished, (None, 3, 1000))
    assert (fixed, capped) == (1, 3)
    assert 3 < free < 30 and quick < slow / 3


def test_no_worker_is_added_while_the_learner_is_behind(simulation):
    run = simulation({"cluster.autoscale_workers": 100}, collect=0.1, train=30)
    run.launch_seconds = 20
    run.run()
    assert run.time > 100 and len(run.live) == len(run.driver._workers.plans) == 1


def test_with_no_autoscaler_the_run_goes_on_with_the_workers_that_fit(simulation):
    run = simulation({"cluster.autoscale_workers": 100}, collect=10, train=0.1)
    assert run.run() == "total_steps"
    assert len(run.driver._workers.plans) == 4  # two on its cores, and one request that stands


def test_nodes_may_take_longer_than_the_timeout_if_an_autoscaler_is_launching_them(simulation):
    settings = {"workers.count": 4, "total_steps": 200_000}
    with pytest.raises(InputError, match="2 of 4 workers"):
        simulation(settings).run()
    run = simulation(settings)
    run.launch_seconds = 150
    assert run.run() == "total_steps" and len(run.live) == 2
