"""What the learner minimises. A user's own objective is a subclass of ours."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distributed_rl.agent import losses
from distributed_rl.agent.network import Prediction, QNetwork
from distributed_rl.config.training import Config
from distributed_rl.replay.batch import Batch


class Loss(NamedTuple):
    loss: Tensor
    """[batch]. The learner applies the importance weights, and takes the mean."""
    error: Tensor
    """[batch]. Its magnitude is the transition's new priority."""
    q: Tensor | None = None
    """[batch]: of the action taken, for `losses/q_values`."""
    prediction: Prediction | None = None
    """The online network's pass over `batch.observation`, for a further term to reuse."""
    metrics: Mapping[str, Tensor] = MappingProxyType({})
    """The mean of each is logged as `objective/NAME`."""
    cut_off: Tensor | None = None
    """With `network.c51_widen`: the share of the targets whose mean lies beyond the atoms."""

    def plus(self, term: Tensor, **metrics: Tensor) -> "Loss":
        """With a further term, [batch] or one number, and further metrics."""
        return self._replace(loss=self.loss + term, metrics={**self.metrics, **metrics})


class Objective(nn.Module):
    """The temporal-difference loss that the settings describe. Any target goes with any head.

    The parameters and buffers of a subclass are trained and checkpointed with the network's.
    """

    def __init__(self, config: Config, network: QNetwork) -> None:
        """`network` is there for its sizes."""
        super().__init__()
        self.config = config

    def forward(self, batch: Batch, online: QNetwork, target: QNetwork) -> Loss:
        """Moves the prediction for (s, a) towards r + discount · the target's prediction for s′."""
        settings = self.config.learner
        batch = batch._replace(
            observation=online.prepare(batch.observation),
            next_observation=online.prepare(batch.next_observation),
        )
        prediction = online.predict(batch.observation, batch.legal)
        taken = losses.of_action(prediction.outputs, batch.action)
        with torch.no_grad():
            wanted, cut_off = self._td_target(batch, online, target, prediction.outputs)
        if self.config.network.has_atoms:
            loss, error = losses.categorical_loss(taken, wanted)
        elif prediction.fractions is not None:
            kappa = settings.quantile_kappa
            loss, error = losses.quantile_loss(taken, wanted, prediction.fractions, kappa)
        else:
            loss, error = losses.scalar_loss(taken, wanted, huber=settings.loss == "huber")
        return Loss(loss, error, online.mean(taken.detach()), prediction, cut_off=cut_off)

    def _td_target(
        self, batch: Batch, online: QNetwork, target: QNetwork, outputs: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """[batch, outputs]: values on the network's scale, or the probability of each atom.

        Also returns `Loss.cut_off`. The online network's atoms may be wider than the target's.
        """
        settings = self.config.learner
        head = self.config.network.head
        is_categorical = head == "c51"
        next_outputs = target.predict(batch.next_observation, batch.next_legal).outputs
        if settings.double:
            next_q = online(batch.next_observation, batch.next_legal)
        else:
            next_q = target.q_values(next_outputs, batch.next_legal)
        if head == "hl_gauss":  # only the means count, and without double Q they are known
            means = target.mean(next_outputs) if settings.double else next_q.nan_to_num(neginf=0)
            later = means[:, None]
        else:
            later = next_outputs.softmax(1) if is_categorical else target.to_returns(next_outputs)

        if settings.munchausen:
            reward = self._munchausen_reward(batch, online, target, outputs, next_q)
            later = losses.soft(later, next_q, settings.munchausen_tau)
        else:
            reward = batch.reward
            later = losses.greedy(later, next_q)

        returns = target.to_returns(target.atoms) if is_categorical else later
        values = target.from_returns(losses.bootstrap(reward, batch.discount, returns))
        cut_off = None
        if self.config.network.c51_widen:
            mean = (values * later).sum(1) if is_categorical else values[:, 0]
            cut_off = losses.is_cut_off(mean, online.atoms).float().mean()
        if head == "hl_gauss":
            return losses.bell(values, online.atoms), cut_off
        return losses.project(values, later, online.atoms) if is_categorical else values, cut_off

    def _munchausen_reward(
        self, batch: Batch, online: QNetwork, target: QNetwork, outputs: Tensor, next_q: Tensor
    ) -> Tensor:
        """With n-step returns, the first action alone gets the bonus."""
        settings = self.config.learner
        tau = self.config.learner.munchausen_tau
        if settings.munchausen_policy == "online":
            q = online.q_values(outputs, batch.legal)
        else:
            q = target(batch.observation, batch.legal)
        bonus = losses.munchausen_bonus(q, batch.action, tau, settings.munchausen_alpha)
        return batch.reward + bonus + batch.discount * losses.entropy_bonus(next_q, tau)
