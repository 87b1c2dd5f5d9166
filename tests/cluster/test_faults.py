"""Short forms of the scripts in benchmarks/, and other faults, on a cluster of three nodes."""

import contextlib
import signal
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import ray

from benchmarks import coordinator
from benchmarks.chaos import chaos
from benchmarks.driver_kills import driver_kills
from benchmarks.local_cluster import CARTPOLE, local_cluster
from benchmarks.stalls import stalls
from distributed_rl import ray_private, ray_session, train
from distributed_rl.errors import InputError
from distributed_rl.runs import checkpoint
from distributed_rl.runs.lookup import find_checkpoint
from distributed_rl.training.ray_fleet import RayFleet
from distributed_rl.training.shard_pool import ShardPool

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2, 2) as cluster:
        yield cluster


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


def test_the_cluster_listens_on_loopback_alone(cluster):
    sockets = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets += process.net_connections()
    hosts = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}


def test_learning_goes_on_through_kills_and_each_is_logged_and_counted_once(cluster, run_dir):
    result = chaos(cluster, run_dir, kills=4, goal=60, seed=0)  # random play scores 22
    assert result["kills"] == {"worker": 1, "shard": 1, "learner": 1, "node": 1}
    assert result["restarts_counted"] == result["actors_killed"]
    assert result["restarts_logged"] == sum(result["actors_killed"].values())
    assert result["exit_status"] == 128 + signal.SIGTERM


def test_a_killed_driver_is_resumed_to_the_end(cluster, run_dir):
    result = driver_kills(cluster, run_dir, kills=1, seed=0)
    assert result["checkpoint_after_each_kill"][0] > 0
    assert result["exit_status"] == 0
    assert result["reached_total_steps"] and result["one_history"]
    assert not result["replay_was_refilled"]


def test_workers_wait_for_a_stalled_shard_or_learner_and_nothing_piles_up(cluster, run_dir):
    for result in stalls(cluster, run_dir, seconds=1).values():
        assert result["steps_played"] <= 10 * 4 * 32  # rollouts, of which it plays 10 a second
        assert result["memory_mb"][1] - result["memory_mb"][0] < 30
        assert result["spilled_files"] == [0, 0]


def nodes_holding(reference):
    """Ray hears where an object is a moment after it hears that the object is ready."""
    deadline = time.monotonic() + 2
    while True:
        nodes = ray.experimental.get_object_locations([reference])[reference]["node_ids"]
        if nodes or time.monotonic() > deadline:
            return set(nodes)
        time.sleep(0.01)


@pytest.fixture(scope="module")
def watched_run(cluster, tmp_path_factory):
    """Notes where rollouts are as the driver hands them on."""
    run_dir, holders, offer = tmp_path_factory.mktemp("run"), [], ShardPool.offer

    def watched_offer(shards, rollout):
        if len(holders) < 20:
            ray.wait([rollout.segments], fetch_local=False)  # the report can be ready before it
            holders.append(nodes_holding(rollout.segments))
            assert ray.get_runtime_context().get_node_id() == cluster.nodes.head_node.node_id
        offer(shards, rollout)

    with mock.patch.object(ShardPool, "offer", watched_offer):
        measured = coordinator.measure(cluster, run_dir, workers=1, seconds=1, save_replay=False)
    return SimpleNamespace(holders=holders, measured=measured)


def test_unsaved_rollouts_reach_the_shards_without_passing_through_the_driver(cluster, watched_run):
    assert len(watched_run.holders) == 20
    for found in watched_run.holders:
        assert found  # a result that Ray had sent to the driver would be in no node's store
        assert cluster.nodes.head_node.node_id not in found


def test_a_rollout_and_its_updates_cost_the_coordinator_a_few_calls(watched_run):
    measured = watched_run.measured
    assert 2 < measured["calls_per_second"] / measured["rollouts_per_second"] < 4


@pytest.mark.parametrize("placement", ["learner", "actors"])
def test_two_learners_on_two_nodes_survive_the_loss_of_one(cluster, run_dir, placement):
    settings = ("--learner.count=2", f"--replay.placement={placement}", "--replay.shards=2")
    often = "--checkpoint.period_minutes=0.01"
    with cluster.train(run_dir, *CARTPOLE, *settings, often, "--workers.count=1") as driver:
        driver.until_learning()
        ranks = [cluster.actors("learner", node) for node in cluster.nodes.list_all_nodes()]
        assert list(map(len, ranks)) == [0, 1, 1]
        ranks[1][0].kill()
        driver.until_learning(restarts_learner=1)
        assert driver.stop() == 128 + signal.SIGTERM, driver.log
    saved = checkpoint.read(find_checkpoint(run_dir), training_state=True)
    assert saved.counters.updates >= driver.row["updates"]
    assert "refilling" not in driver.log
    assert saved.counters.restarts == {"learner": 1}
    assert driver.log.count("replacing it") == 1


def test_a_sweep_gives_each_run_a_node_for_its_learner_and_its_worker(cluster, run_dir):
    arguments = ("--games=CartPole-v1", "--seeds=2", "--total_steps=1e7", "--workers.count=1")
    where = (f"--address={cluster.nodes.address}", f"--run_dir={run_dir}", "--wandb.mode=disabled")
    command = [sys.executable, "-m", "distributed_rl", "sweep", "debug", *arguments, *where]
    with subprocess.Popen(command) as sweep:
        try:
            while len(cluster.actors("learner")) < 2 or len(cluster.actors("worker")) < 2:
                assert sweep.poll() is None
                time.sleep(0.2)
            for kind in "learner", "worker":
                found = [cluster.actors(kind, node) for node in cluster.nodes.list_all_nodes()]
                assert list(map(len, found)) == [0, 1, 1]
        finally:
            sweep.terminate()


def test_a_late_node_gets_a_worker_and_a_hung_worker_is_replaced(cluster, run_dir):
    settings = ("--cluster.call_timeout_seconds=4", "--workers.threads=2")
    with cluster.train(run_dir, *CARTPOLE, *settings) as driver:
        driver.until_learning(workers_count=1)
        (hung,) = cluster.actors("worker")
        hung.suspend()
        late = cluster.add_node(2)
        try:
            driver.until(lambda: driver.row["restarts/worker"] and not hung.is_running())
            driver.until_learning(workers_count=2)
            assert cluster.actors("worker", late)
            assert "worker 0 gave no answer in cluster.call_timeout_seconds=4" in driver.log
        finally:
            cluster.kill_node(late)
            cluster.nodes.wait_for_nodes()


@pytest.mark.parametrize(
    ("settings", "limits", "message"),
    [
        (
            {"learner.device": "cuda", "workers.threads": 8},
            None,
            "needs 8 CPUs and 1 GPUs, and the cluster has 4 CPUs and 0 GPUs",
        ),
        ({"workers.count": 99}, {"CPU": 64}, "needs 99 CPUs .* can grow to 64 CPUs"),
    ],
)
def test_a_request_that_can_never_be_met_names_what_is_missing(
    cluster, run_dir, monkeypatch, settings, limits, message
):
    if limits:
        monkeypatch.setattr(RayFleet, "growth_limits", lambda _: limits)
    base = {"games": "CartPole-v1", "cluster.start_timeout_seconds": 1, "wandb.mode": "disabled"}
    with pytest.raises(InputError, match=message):
        train("debug", base, settings, address=cluster.nodes.address, run_dir=run_dir)


def test_actors_that_are_slow_to_start_are_not_taken_for_a_lack_of_room(cluster):
    @ray.remote(num_cpus=2)
    class Slow:
        def __init__(self):
            time.sleep(600)

    with ray_session.connect(cluster.nodes.address):
        handles = [Slow.options(num_cpus=8).remote()]
        time.sleep(0.5)
        assert not ray_private.actors_are_starting()
        handles.append(Slow.remote())
        deadline = time.monotonic() + 120
        while not ray_private.actors_are_starting():
            assert time.monotonic() < deadline
            time.sleep(0.1)
