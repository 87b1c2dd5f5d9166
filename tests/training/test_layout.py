import collections
import math

import pytest

from distributed_rl.envs.probe import StepCost
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError
from distributed_rl.training.layout import LEARNER_GPU_SHARE, plan, useful_threads
from distributed_rl.training.nodes import Node

ATARI = Spec((1, 84, 84), 4, 18, atari=True)
VECTORS = Spec((4,), 1, 2, atari=False)
WAITING, COMPUTING = StepCost(0.05, 1e-4, 0.06, waits=True), StepCost(0.02, 0.02, 0.03)
LAPTOP = Node("laptop", 2, 0, 16e9)
GPU_HOST = Node("gpu", 16, 1, 90e9, 80e9)


def test_beside_a_gpu_a_few_threaded_workers_fill_the_cores(configure):
    layout = plan(configure(), ATARI, [GPU_HOST], local=True)
    assert layout.cuda and layout.shard_actors == 0
    assert [(w.threads, w.gpus > 0, len(w.games)) for w in layout.workers] == [
        (4, True, 64)
    ] * 3 + [(3, True, 64)]


@pytest.mark.parametrize("count", [None, 6, 100])
def test_on_a_large_host_the_workers_leave_the_learner_its_part_of_the_gpu(configure, count):
    layout = plan(configure({"workers.count": count}), ATARI, [GPU_HOST._replace(cpus=192)], True)
    shares = [worker.gpus for worker in layout.workers if worker.gpus]
    assert len(shares) <= 8 and 0.99 < sum(shares) + LEARNER_GPU_SHARE <= 1 + 1e-9


@pytest.mark.parametrize(("cards", "learners"), [(2, 1), (4, 1), (8, 4), (3, 2)])
def test_workers_keep_to_the_spare_cards(configure, cards, learners):
    config = configure({"learner.count": learners})
    layout = plan(config, ATARI, [GPU_HOST._replace(cpus=64, gpus=cards)], local=True)
    [share] = {worker.gpus for worker in layout.workers if worker.gpus}
    on_gpu = sum(worker.gpus > 0 for worker in layout.workers)
    assert layout.learner_gpus == 1 and on_gpu == 8
    assert int(1 / share) == math.ceil(on_gpu / (cards - learners))


def test_workers_go_where_they_are_told(configure):
    def on_gpu(spec, device):
        layout = plan(configure({"workers.device": device}), spec, [GPU_HOST], local=True)
        assert layout.cuda and sum(worker.threads for worker in layout.workers) == 15
        return any(worker.gpus for worker in layout.workers)

    assert on_gpu(ATARI, "auto") and not on_gpu(ATARI, "cpu")
    assert on_gpu(VECTORS, "cuda") and not on_gpu(VECTORS, "auto")


def test_workers_on_the_learners_card_leave_less_of_it_to_replay(configure):
    small = GPU_HOST._replace(gpu_memory=16e9)
    assert plan(configure(), ATARI, [small], local=True).shard_actors
    assert not plan(configure({"workers.device": "cpu"}), ATARI, [small], True).shard_actors
    assert not plan(configure(), ATARI, [small._replace(gpus=2)], True).shard_actors


def test_a_share_of_a_card_is_the_same_whatever_the_other_shares_hold(configure):
    config = configure({"cluster.cpus": 4, "cluster.gpus": 0.25})
    hosts = [GPU_HOST._replace(free_gpu_memory=free) for free in (80e9, 25e9, 5e9)]
    first, last, crowded = (plan(config, ATARI, [host], local=False) for host in hosts)
    assert first == last and not last.shard_actors and crowded.shard_actors


def test_cpu_nodes_run_a_worker_a_core_and_hold_shards(configure):
    nodes = [GPU_HOST, *(Node(str(i), 32, 0, 60e9) for i in range(8))]
    layout = plan(configure("apex"), ATARI, nodes, local=False)
    assert collections.Counter(w.gpus > 0 for w in layout.workers) == {True: 4, False: 256}
    assert layout.shard_actors == 8


def test_replay_moves_to_compressed_actors_when_it_does_not_fit_the_learner(configure):
    assert plan(configure(), ATARI, [LAPTOP], local=True).shard_actors == 0
    assert plan(configure(), ATARI, [LAPTOP._replace(memory=6e9)], local=True).shard_actors == 1
    assert plan(configure(), ATARI, [GPU_HOST._replace(gpu_memory=11.5e9)], local=True).shard_actors


def test_a_short_run_fits_where_a_full_replay_would_not(configure):
    camera, small = Spec((3, 64, 64), 4, 5, atari=False), LAPTOP._replace(memory=6e9)
    assert plan(configure(total_steps=100_000), camera, [small], local=True).replay_bytes < 4e9
    with pytest.raises(InputError, match="capacity=1000000 needs"):
        plan(configure(), camera, [small], local=True)


def test_a_run_keeps_to_its_share_of_a_cluster(configure):
    config = configure({"cluster.cpus": 4, "cluster.gpus": 0.25})
    layout = plan(config, ATARI, [GPU_HOST, LAPTOP], local=False)
    assert layout.cuda and sum(worker.cpus for worker in layout.workers) == 4


@pytest.mark.parametrize("workers", [1, 2, 7])
def test_games_get_equal_numbers_of_environments(configure, workers):
    config = configure({"workers.count": workers}, games="pong,qbert,alien,boxing,breakout")
    layout = plan(config, ATARI, [LAPTOP], local=True)
    counts = collections.Counter(game for worker in layout.workers for game in worker.games)
    assert len(counts) == 5 and len(set(counts.values())) == 1
    assert sum(worker.cpus for worker in layout.workers) <= 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replay.capacity": 1e7, "replay.placement": "learner"}, r"needs 84\.\d GB"),
        ({"replay.capacity": 1e9}, r"needs [\d,.]+ GB.*room for 16\.0 GB"),
        ({"learner.device": "cuda"}, "need 1 GPU.*has 0"),
        ({"workers.device": "cuda"}, "need 1 GPU.*has 0"),
        ({"workers.envs": 1024, "replay.capacity": 20_000}, "send 32768 steps at once"),
        ({"workers.count": 300}, "300 workers.*2 CPUs"),
    ],
)
def test_what_a_machine_cannot_do_is_refused(configure, settings, message):
    with pytest.raises(InputError, match=message):
        plan(configure(settings), ATARI, [LAPTOP], local=True)


@pytest.mark.parametrize(
    ("cost", "settings", "workers"),
    [
        (StepCost(2e-5, 2e-5, 0.01), {}, [(64, False)]),
        (WAITING, {}, [(64, True)]),
        (WAITING, {"workers.overlap": False}, [(1, False)]),
        (COMPUTING, {}, [(3, False)] * 2),
        (COMPUTING, {"workers.envs": 8}, [(8, False)] * 2),
        (COMPUTING, {"deterministic": True}, [(64, False)]),
    ],
)
def test_workers_follow_the_cost_of_a_step(configure, cost, settings, workers):
    config = configure(settings, {"replay.samples_per_step": 8, "replay.capacity": 10**6})
    layout = plan(config, VECTORS, [LAPTOP], True, cost)
    assert [(len(worker.games), worker.overlap) for worker in layout.workers] == workers


def test_a_worker_is_given_time_for_its_slowest_tick(configure):
    layout = plan(configure({"workers.envs": 8}), VECTORS, [LAPTOP], True, StepCost(30, 30, 200))
    assert layout.worker_seconds > 8 * 30 + 200
    assert plan(configure(), ATARI, [LAPTOP], True).worker_seconds == 0


@pytest.mark.parametrize(("steps", "envs"), [(50_000, 16), (500_000, 156), (50_000_000, 256)])
def test_a_short_run_gets_few_enough_environments_for_a_hundred_rounds(configure, steps, envs):
    layout = plan(configure(total_steps=steps), ATARI, [GPU_HOST], local=True)
    assert sum(len(worker.games) for worker in layout.workers) == envs


def test_an_lstm_gets_more_threads_only_if_it_is_wide(configure):
    def threads(**network):
        return useful_threads(configure(network=network, learner={"batch_size": 512}), VECTORS)

    assert threads(hidden=256) == threads(hidden=128, memory="lstm") == 1
    assert threads(hidden=256, memory="lstm") > 1
