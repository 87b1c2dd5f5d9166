"""The rules of temporal-difference learning, as pure functions of tensors, one rule to a function.

`q` is [batch, actions], with −∞ for an illegal action. `outputs` is [batch, outputs, actions]: for
each action one value, its quantiles, or the probabilities of C51's atoms.
"""

import torch
from torch import Tensor
from torch.nn import functional

LOWEST_LOG_POLICY = -1.0  # Munchausen's l₀
BELL_WIDTH = 0.75  # HL-Gauss's σ, in gaps between atoms


def of_action(outputs: Tensor, action: Tensor) -> Tensor:
    """The outputs of each row's own action: [batch, outputs]."""
    return outputs.gather(2, action[:, None, None].expand(-1, outputs.shape[1], 1)).squeeze(2)


def greedy(outputs: Tensor, q: Tensor) -> Tensor:
    """The outputs of the action that is best under `q`.

    That is the target's own (Mnih et al. 2015), or for double Q the online network's (van Hasselt
    et al. 2016).
    """
    return of_action(outputs, q.argmax(1))


def soft(outputs: Tensor, q: Tensor, tau: float) -> Tensor:
    """The mean of the outputs under π = softmax(Q / τ)."""
    return (outputs * (q / tau).softmax(1)[:, None]).sum(2)


def entropy_bonus(q: Tensor, tau: float) -> Tensor:
    """τ times the entropy of π = softmax(Q / τ): [batch]."""
    policy = (q / tau).softmax(1)
    return -tau * torch.xlogy(policy, policy).sum(1)


def munchausen_bonus(q: Tensor, action: Tensor, tau: float, alpha: float) -> Tensor:
    """α · max(τ ln π(a | s), l₀), with π = softmax(Q / τ) (Vieillard et al. 2020): [batch]."""
    log_policy = (q / tau).log_softmax(1).gather(1, action[:, None]).squeeze(1)
    return alpha * (tau * log_policy).clamp(min=LOWEST_LOG_POLICY)


def bootstrap(reward: Tensor, discount: Tensor, later: Tensor) -> Tensor:
    """r + discount · each later return: [batch], [batch] and [batch or none, outputs]."""
    return reward[:, None] + discount[:, None] * later


def project(values: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """C51 (Bellemare et al. 2017): splits each probability between its value's nearest atoms."""
    distance = (values.clamp(atoms[0], atoms[-1])[:, None] - atoms[:, None]).abs_()
    shares = (1 - distance / (atoms[1] - atoms[0])).clamp_(min=0)  # [batch, atoms, values]
    return (shares @ probabilities[..., None]).squeeze(2)


def bell(value: Tensor, atoms: Tensor) -> Tensor:
    """HL-Gauss (Farebrother et al. 2024): a Gaussian's probabilities around each value, [batch, 1].

    It is the density at each atom, not the mass between edges. Away from the ends, both keep
    the mean.
    """
    gaps = (atoms - value.clamp(atoms[0], atoms[-1])) / (atoms[1] - atoms[0])
    return (-0.5 * (gaps / BELL_WIDTH) ** 2).softmax(1)


def is_cut_off(value: Tensor, atoms: Tensor) -> Tensor:
    """Whether each value, [batch], lies beyond the atoms by more than rounding could take it."""
    margin = 0.01 * (atoms[1] - atoms[0])
    return (value < atoms[0] - margin) | (value > atoms[-1] + margin)


# Each loss takes a prediction and a target, [batch, outputs], and gives the loss and the error.


def scalar_loss(value: Tensor, target: Tensor, huber: bool) -> tuple[Tensor, Tensor]:
    """δ² or Huber(δ), and δ."""
    penalty = functional.huber_loss if huber else functional.mse_loss
    return penalty(value, target, reduction="none").squeeze(1), (target - value.detach()).squeeze(1)


def categorical_loss(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The KL divergence from the target's probabilities, as both."""
    loss = functional.kl_div(logits.log_softmax(1), target, reduction="none").sum(1)
    return loss, loss.detach()


def quantile_loss(
    quantiles: Tensor, target: Tensor, fractions: Tensor, kappa: float
) -> tuple[Tensor, Tensor]:
    """Σ_i mean_j |τ_i − [δ_ij < 0]| · Huber(δ_ij) / κ (Dabney et al. 2018), and the mean |δ_ij|."""
    quantiles, target = torch.broadcast_tensors(quantiles[:, :, None], target[:, None])
    delta = target - quantiles.detach()
    fractions = fractions[:, :, None]
    weight = torch.where(delta < 0, 1 - fractions, fractions)
    penalty = functional.smooth_l1_loss(quantiles, target, reduction="none", beta=kappa)
    return (weight * penalty).mean(2).sum(1), delta.abs().mean((1, 2))
