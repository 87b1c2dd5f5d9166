"""On a real Ray that counts two GPUs, which torch cannot use."""

import functools

import numpy as np
import pytest
import torch

from distributed_rl import InputError, evaluate, ray_session, train
from distributed_rl.evaluation import episode_tasks
from distributed_rl.ray_session import ray
from distributed_rl.training import gpus, nodes
from distributed_rl.training.fleet import Actor, Call
from distributed_rl.training.ray_fleet import RayFleet

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use a GPU here")
BRIEF = {"total_steps": 300, "workers.envs": 2, "env.max_frames": 200, "wandb.mode": "disabled"}


@pytest.fixture(scope="module")
def two_cards():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray, "init", functools.partial(ray.init, num_gpus=2))
        with ray_session.connect():
            yield


@pytest.mark.slow
def test_auto_learns_and_evaluates_on_the_cpu_and_says_why(
    two_cards, plain_logging, caplog, tmp_path
):
    result = train("debug", BRIEF, run_dir=tmp_path)
    assert result.updates and "Learning on the CPU: torch" in caplog.text
    assert episode_tasks._gpu_room()[0]
    assert evaluate(result, episodes=1, random=False)["games"]["pong"]["capped"] == 1


@pytest.mark.slow
def test_cuda_is_refused_in_one_line(two_cards, configure):
    with pytest.raises(InputError, match=r"^device=cuda, but torch .* cannot use the GPU \(.+\)$"):
        gpus.examined(nodes.survey(), configure({"learner.device": "cuda"}))


@pytest.mark.slow
def test_an_actor_with_a_gpu_keeps_off_nodes_whose_cards_are_unusable(two_cards):
    [node] = nodes.survey()
    fleets = RayFleet(None, [node.id]), RayFleet(None, ["0" * len(node.id)])
    for fleet in fleets:
        fleet.start(actor := Actor("learner", 0, np.random.SeedSequence(0), gpus=1))
        fleet.send(Call(actor, "locate", None), ())
    assert fleets[1].receive(120).result == node.id and fleets[0].receive(1) is None
    assert [fleet.nodes()[0].gpus for fleet in fleets] == [0, 2]
    for fleet in fleets:
        fleet.close()


@pytest.mark.parametrize(
    ("visible", "own", "index"), [(None, 1, 1), ("4,6", "6", 1), ("GPU-a,GPU-b", "GPU-a", 0)]
)
def test_an_actor_takes_its_own_of_the_cards_that_it_sees(monkeypatch, visible, own, index):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [own])
    monkeypatch.setattr(torch.cuda, "set_device", (taken := []).append)
    assert [gpus.take_own_gpu()] == taken == [torch.device("cuda", index)]
