"""The optimiser, its schedule and the moving target, against torch's own."""

import copy

import pytest
import torch
from torch import nn

from distributed_rl.agent import muon
from distributed_rl.agent.learner import Learner
from distributed_rl.agent.optimizer import Optimizer, scheduled_lr
from distributed_rl.config.agent import LearnerConfig
from distributed_rl.replay.batch import to_numpy
from tests.agent.examples import CPU, VECTORS, configure, random_batch


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (6, 5, 2, 2)], ids=str)
def test_steps_equal_those_of_torchs_muon_and_adamw(shape):
    torch.manual_seed(0)
    ours = nn.ParameterList([torch.randn(shape), torch.randn(7)])
    matrix, bias = nn.Parameter(ours[0].detach().flatten(1).clone()), copy.deepcopy(ours[1])
    start = matrix.detach().clone()
    settings = LearnerConfig(lr=0.01, weight_decay=0.5, max_grad_norm=5, adam_epsilon=1e-8)
    optimizer = Optimizer(ours, settings, for_muon=[ours[0]])
    shared = {"lr": 0.01, "weight_decay": 0.5}
    theirs = [
        torch.optim.Muon(
            [matrix], ns_steps=muon.ITERATIONS, adjust_lr_fn="match_rms_adamw", **shared
        ),
        torch.optim.AdamW([bias], **shared),
    ]
    for scale in 0.1, 3, 0.2, 1, 0.3:  # some are clipped
        for parameter, twin in zip(ours, (matrix, bias), strict=True):
            parameter.grad = scale * torch.randn_like(parameter)
            twin.grad = parameter.grad.view(twin.shape).clone()
        optimizer.step()
        nn.utils.clip_grad_norm_([matrix, bias], 5)
        for each in theirs:
            each.step()
    torch.testing.assert_close(ours[1], bias)
    beyond_decay = (matrix - start * (1 - 0.005) ** 5).norm()
    assert (ours[0].flatten(1) - matrix).norm() < 0.05 * beyond_decay  # torch's is in bfloat16


def test_muon_evens_out_singular_values_and_keeps_their_directions():
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(4, 9), full_matrices=False)
    result = muon.orthogonalized(left * torch.tensor([30, 10, 3, 1.0]) @ right)
    values = left.T @ result @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-3, rtol=0)
    assert values.diag().min() > 0.6 and values.diag().max() < 1.25
    assert not muon.orthogonalized(torch.zeros(4, 9)).any()


@pytest.mark.parametrize("shape", [(40, 40), (40, 300), (300, 40)])
def test_muon_puts_each_singular_value_through_its_polynomial(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape).double(), full_matrices=False)
    values = torch.logspace(0, -4, 40).double()
    result = muon.orthogonalized((left * values @ right).float())
    values = values / values.norm()
    a, b, c = muon.QUINTIC
    for _ in range(muon.ITERATIONS):
        values = a * values + b * values**3 + c * values**5
    torch.testing.assert_close(result.double(), left * values @ right, atol=1e-4, rtol=0)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_schedule_is_torchs_and_then_stays_at_its_end(schedule):
    settings = LearnerConfig(lr=2, lr_schedule=schedule, lr_schedule_steps=8, final_lr_fraction=0.1)
    sgd = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=2)
    if schedule == "linear":
        theirs = torch.optim.lr_scheduler.LinearLR(sgd, 1, 0.1, total_iters=8)
    else:
        theirs = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 8, eta_min=0.2)
    for step in range(9):
        assert scheduled_lr(settings, step) == pytest.approx(theirs.get_last_lr()[0])
        sgd.step()
        theirs.step()
    assert scheduled_lr(settings, 1000) == pytest.approx(0.2)


def test_the_learner_follows_the_schedule_by_the_steps_that_its_updates_stand_for():
    falling = {"lr_schedule": "linear", "lr_schedule_steps": 20_010, "final_lr_fraction": 0}
    learner = Learner(configure(learner=falling | {"batch_size": 16}), VECTORS, CPU)
    moved = []
    for _ in range(7):  # each stands for two steps, after a warm-up of 20,000
        before = learner.online.head.weight.clone()
        learner.train_on([to_numpy(random_batch(VECTORS, 16))])
        moved.append(not torch.equal(before, learner.online.head.weight))
    assert moved == [True] * 5 + [False] * 2


def test_a_moving_target_takes_steps_too_small_for_bfloat16_and_is_restored():
    settings = {"target_tau": 0.001, "target_period_updates": 2, "precision": "bfloat16"}
    config = configure(learner=settings | {"batch_size": 4, "optimizer": "muon"}, hidden=16)
    learner = Learner(config, VECTORS, CPU)
    average = learner.online.hidden.weight.detach().double()
    for update in range(1, 41):
        learner.train_on([to_numpy(random_batch(VECTORS, 4))])
        if update % 2 == 0:
            average = 0.999 * average + 0.001 * learner.online.hidden.weight.detach()
    saved = torch.from_numpy(learner.state()[1]["target.hidden.weight"])
    torch.testing.assert_close(saved, average.float(), atol=3e-7, rtol=0)

    restored = Learner(config.model_copy(update={"seed": 1}), VECTORS, CPU)
    restored.load(*learner.state())
    for each in learner, restored:
        assert torch.equal(each.target.hidden.weight, saved.bfloat16())


@pytest.mark.parametrize("network", [{}, {"two_streams": True}, {"head": "c51"}], ids=str)
def test_with_a_zero_head_every_first_q_is_zero_and_the_trunk_still_learns(network):
    learner = Learner(configure(learner={"zero_head": True}, **network), VECTORS, CPU)
    batch, before = random_batch(VECTORS, 8), learner.online.trunk[1].weight.clone()
    assert learner.online(batch.observation, batch.legal)[:, :-1].abs().max() < 1e-4
    for _ in range(2):
        learner.update(batch)
    assert not torch.equal(before, learner.online.trunk[1].weight)
