"""Temporal-difference losses. Any target goes with any head."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from distributed_rl.agent.network import QNetwork
from distributed_rl.config.agent import LearnerConfig
from distributed_rl.config.training import Config
from distributed_rl.replay.batch import Batch

LOWEST_LOG_POLICY = -1.0  # Munchausen's l₀


class Loss(NamedTuple):
    """Every field is [batch]."""

    loss: Tensor
    error: Tensor
    """The transition's new priority is its magnitude."""
    q: Tensor
    """Of the action taken."""


def td_loss(config: Config, online: QNetwork, target: QNetwork, batch: Batch) -> Loss:
    """Moves the prediction for (s, a) towards r + discount · the target's prediction for s′."""
    settings, head = config.learner, config.network.head
    outputs, fractions = online.predict(batch.observation, batch.legal)
    taken = _pick(outputs, batch.action)
    with torch.no_grad():
        goal = _goal(config, online, target, batch, outputs)
    if head == "c51":
        loss = functional.kl_div(taken.log_softmax(1), goal, reduction="none").sum(1)
        error = loss.detach()
    elif fractions is not None:
        loss, error = _quantile_loss(taken, fractions, goal, settings.quantile_kappa)
    else:
        penalty = functional.huber_loss if settings.loss == "huber" else functional.mse_loss
        loss = penalty(taken, goal, reduction="none").squeeze(1)
        error = (goal - taken.detach()).squeeze(1)
    return Loss(loss, error, online.mean(taken.detach()))


def _goal(
    config: Config, online: QNetwork, target: QNetwork, batch: Batch, outputs: Tensor
) -> Tensor:
    """[batch, outputs]: values on the network's scale, or for C51 the chance of each atom.

    The next action is greedy under the target (Mnih et al. 2015), or with double Q under the online
    network (van Hasselt et al. 2016). With Munchausen it is drawn from a softmax.
    """
    settings, categorical, legal = config.learner, config.network.head == "c51", batch.legal
    next_outputs = target.predict(batch.next_observation, legal).outputs
    if settings.double:
        next_q = online(batch.next_observation, legal)
    else:
        next_q = target.q_values(next_outputs, legal)
    later = next_outputs.softmax(1) if categorical else target.to_returns(next_outputs)

    if settings.munchausen:
        if settings.munchausen_policy == "online":
            q = online.q_values(outputs, legal)
        else:
            q = target(batch.observation, legal)
        policy = (next_q / settings.munchausen_tau).softmax(1)
        reward = _munchausen_reward(settings, batch, q, policy)
        later = (later * policy[:, None]).sum(2)
    else:
        reward, later = batch.reward, _pick(later, next_q.argmax(1))

    returns = target.to_returns(target.atoms) if categorical else later
    goal = target.from_returns(reward[:, None] + batch.discount[:, None] * returns)
    return _project(goal, later, target.atoms) if categorical else goal


def _munchausen_reward(
    settings: LearnerConfig, batch: Batch, q: Tensor, next_policy: Tensor
) -> Tensor:
    """r + α · max(τ ln π(a | s), l₀) + discount · τ · entropy of π(· | s′), π = softmax(Q / τ).

    Vieillard et al. (2020). With n-step returns, the first action alone earns the bonus.
    """
    tau = settings.munchausen_tau
    log_policy = (q / tau).log_softmax(1).gather(1, batch.action[:, None]).squeeze(1)
    bonus = settings.munchausen_alpha * (tau * log_policy).clamp(min=LOWEST_LOG_POLICY)
    entropy = -torch.xlogy(next_policy, next_policy).sum(1)
    return batch.reward + bonus + batch.discount * tau * entropy


def _project(values: Tensor, chances: Tensor, atoms: Tensor) -> Tensor:
    """C51 (Bellemare et al. 2017): shares each value's chance between its two nearest atoms."""
    distance = (values.clamp(atoms[0], atoms[-1])[:, None] - atoms[:, None]).abs_()
    shares = (1 - distance / (atoms[1] - atoms[0])).clamp_(min=0)  # [batch, atoms, values]
    return (shares @ chances[..., None]).squeeze(2)


def _quantile_loss(
    quantiles: Tensor, fractions: Tensor, goal: Tensor, kappa: float
) -> tuple[Tensor, Tensor]:
    """Σ_i mean_j |τ_i − [δ_ij < 0]| · Huber(δ_ij) / κ (Dabney et al. 2018), and the mean |δ_ij|."""
    quantiles, goal = torch.broadcast_tensors(quantiles[:, :, None], goal[:, None])
    delta, fractions = goal - quantiles.detach(), fractions[:, :, None]
    weight = torch.where(delta < 0, 1 - fractions, fractions)
    penalty = functional.smooth_l1_loss(quantiles, goal, reduction="none", beta=kappa)
    return (weight * penalty).mean(2).sum(1), delta.abs().mean((1, 2))


def _pick(outputs: Tensor, action: Tensor) -> Tensor:
    """[batch, outputs, actions] and [batch] to [batch, outputs]."""
    return outputs.gather(2, action[:, None, None].expand(-1, outputs.shape[1], 1)).squeeze(2)
