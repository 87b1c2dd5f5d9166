"""A user's own objective: trained, logged, saved, and refused when it is broken."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from distributed_rl.agent import losses
from distributed_rl.agent.learner import Learner
from distributed_rl.agent.user_objective import try_objective
from distributed_rl.errors import InputError
from distributed_rl.replay.batch import to_numpy
from tests.agent.examples import CPU, PICTURES, VECTORS, configure, random_batch

OWN = "tests.agent.examples:"


def learner_with(objective, spec=VECTORS, **settings):
    settings = {"objective": objective, "batch_size": 8, "precision": "float32", **settings}
    return Learner(configure(learner=settings, hidden=16), spec, CPU)


def test_an_added_term_trains_its_own_parameters_and_is_logged():
    torch.manual_seed(0)
    learner, batch = learner_with(f"{OWN}PredictsReward", lr=0.01), random_batch(VECTORS, 8)
    hidden = learner.online.predict(batch.observation, batch.legal).hidden[:, 0]
    expected = (learner.objective.predictor(hidden)[:, 0] - batch.reward).square().mean().item()
    before = learner.objective.predictor.weight.clone()

    reports = [learner.train_on([to_numpy(batch)])[0] for _ in range(100)]

    assert reports[0].metrics == {"reward_error": pytest.approx(expected, rel=1e-5)}
    assert reports[-1].metrics["reward_error"] < expected / 10
    assert not torch.equal(learner.objective.predictor.weight, before)


def test_a_replacement_sets_the_loss_and_the_priorities():
    learner, batch = learner_with(f"{OWN}AbsoluteError"), random_batch(VECTORS, 8)
    batch = batch._replace(probability=torch.ones(8))
    q = learner.online(batch.observation, batch.legal)[torch.arange(8), batch.action]
    error = (batch.reward - q).detach()

    report, [(_, errors)] = learner.train_on([to_numpy(batch)])

    assert report.loss == pytest.approx(error.abs().mean().item(), rel=1e-5)
    np.testing.assert_allclose(errors, error, atol=1e-6)


def test_a_restored_learner_has_the_objective_s_state_and_goes_on_alike():
    original, restored = (learner_with(f"{OWN}PredictsReward") for _ in range(2))
    batch = random_batch(VECTORS, 8)
    for _ in range(3):
        original.update(batch)
    restored.load(*original.state())
    for learner in original, restored:
        learner.update(batch)
    assert restored.objective.calls == 4
    assert original.weights().keys() == learner_with(None).weights().keys()
    for ours, theirs in zip(restored.state(), original.state(), strict=True):
        assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)


def test_a_saved_state_that_no_longer_fits_is_refused():
    learner = learner_with(f"{OWN}PredictsReward")
    state, config = learner.state()[1], learner.objective.config
    assert try_objective(config, VECTORS, state) == ["reward_error"]
    state["objective.predictor.bias"] = np.zeros(7, np.float32)
    with pytest.raises(InputError, match=r"do not fit learner.objective=.*predictor.bias"):
        try_objective(config, VECTORS, state)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere:Loss", "cannot import it: ModuleNotFoundError"),
        ("torch.nn:MSELoss", "not a subclass of distributed_rl.Objective"),
        (f"{OWN}AveragesEarly", r"its loss must have the shape \[batch\], not \[\]"),
        (f"{OWN}HasNoGradient", "does not require grad"),
        ("__main__:Mine", "move the class to a module"),
        ("Mine", "is not module:Class"),
    ],
)
def test_a_broken_objective_is_named_in_one_line(name, message):
    with pytest.raises(InputError, match=f"^learner.objective=.*{message}") as error:
        try_objective(configure(learner={"objective": name}), VECTORS)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("spec", [VECTORS, PICTURES])
def test_the_manual_s_example_adds_its_penalty_over_legal_actions(spec, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
    (tmp_path / "my_loss.py").write_text(re.search(r"(?s)# my_loss.py\n(.*?)```", page)[1])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_loss", raising=False)
    learner, batch = learner_with("my_loss:Conservative", spec), random_batch(spec, 8)
    q = learner.online(batch.observation, batch.legal)[:, :-1].detach()
    gap = q.exp().sum(1).log() - q[torch.arange(8), batch.action]

    report, _ = learner.train_on([to_numpy(batch)])

    assert report.metrics["gap"] == pytest.approx(gap.mean().item(), rel=1e-4)
    assert np.isfinite(report.grad_norm)


def test_the_rules_work_on_plain_tensors():
    outputs, q = torch.tensor([[[4.0, 6.0, 99.0]]]), torch.tensor([[0.0, np.log(3), -np.inf]])
    assert losses.greedy(outputs, q).item() == 6
    assert losses.soft(outputs, q, tau=1).item() == pytest.approx(5.5)
    assert losses.entropy_bonus(q, tau=1).item() == pytest.approx(np.log(4) - 0.75 * np.log(3))
    assert losses.munchausen_bonus(q, torch.tensor([1]), 1, 0.5).item() == pytest.approx(
        0.5 * np.log(0.75)
    )
