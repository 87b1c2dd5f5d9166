"""Temporal-difference losses."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from distributed_rl.agent.network import QNetwork
from distributed_rl.config.training import Config
from distributed_rl.replay.batch import Batch


class Loss(NamedTuple):
    """Every field is [batch]."""

    loss: Tensor
    error: Tensor
    """The transition's new priority is its magnitude."""
    q: Tensor
    """Of the action taken."""


def td_loss(config: Config, online: QNetwork, target: QNetwork, batch: Batch) -> Loss:
    """Q(s, a) ← r + discount · Q_target(s′, a′), where a′ is greedy.

    Greedy under Q_target (Mnih et al. 2015), or with double Q under Q (van Hasselt et al. 2016).
    """
    with torch.no_grad():
        next_q = target(batch.next_observation, batch.legal)
        chooser = online(batch.next_observation, batch.legal) if config.learner.double else next_q
        goal = batch.reward + batch.discount * _pick(next_q, chooser.argmax(1))
    q = _pick(online(batch.observation, batch.legal), batch.action)
    penalty = functional.huber_loss if config.learner.loss == "huber" else functional.mse_loss
    return Loss(penalty(q, goal, reduction="none"), goal - q.detach(), q.detach())


def _pick(values: Tensor, action: Tensor) -> Tensor:
    """[batch, actions] and [batch] to [batch]."""
    return values.gather(1, action[:, None]).squeeze(1)
