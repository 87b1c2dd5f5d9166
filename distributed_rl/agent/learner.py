"""The learner: one update function, run eagerly on a CPU and as a CUDA graph on a GPU."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor, nn

from distributed_rl.agent.graph import wait_for_gpu
from distributed_rl.agent.network import QNetwork, Weights, compute_dtype, to_arrays
from distributed_rl.agent.optimizer import Optimizer, scheduled_lr
from distributed_rl.agent.proof import captured_if_right
from distributed_rl.agent.shifts import shifted_images
from distributed_rl.agent.unroll import loss_of
from distributed_rl.agent.user_objective import STATE_PREFIX, build_objective, try_objective
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.batch import Rows, as_tensor, split
from distributed_rl.replay.feeder import Feeder
from distributed_rl.replay.shard import Shard

MAX_BATCHES_IN_DRAW = 16  # they are drawn with the same priorities
MAX_CUT_OFF_SHARE = 0.01  # of the targets, before `network.c51_widen` doubles the range


class LearnerReport(NamedTuple):
    """Means over the updates of one call."""

    loss: float
    q: float
    grad_norm: float
    metrics: dict[str, float]
    """Those of a user's own objective."""
    why_eager: str | None = None
    """In the first report from a GPU: why the update is no CUDA graph, though it was to be."""

    @staticmethod
    def mean(reports: Sequence["LearnerReport"]) -> "LearnerReport":
        loss, q, grad_norm = np.mean([report[:3] for report in reports], axis=0).tolist()
        names = reports[0].metrics
        metrics = {name: float(np.mean([each.metrics[name] for each in reports])) for name in names}
        return LearnerReport(loss, q, grad_norm, metrics)


class Learner:
    """If there is a default `torch.distributed` group, one of its `learner.count` ranks."""

    def __init__(
        self, config: Config, spec: Spec, device: torch.device, shard: Shard | None = None
    ) -> None:
        self._config = config
        self._spec = spec
        self._device = device
        self.shard = shard
        self.updates = 0
        self._is_rank = distributed.is_initialized()
        settings = config.learner
        self._batch_size = config.draws_per_learner
        with torch.random.fork_rng(devices=[]):  # every rank starts from the same weights
            torch.default_generator.manual_seed(config.seed)
            self.online = QNetwork(config, spec, compute_dtype(config, spec, device)).to(device)
            self.objective = build_objective(config, self.online).to(device)
        if settings.zero_head:
            self.online.zero_head()
        self.target = copy.deepcopy(self.online).frozen()
        # A moving average takes steps too small for the target's own bfloat16.
        self._average = copy.deepcopy(self.online) if settings.target_tau < 1 else self.target
        trained = nn.ModuleDict(dict(self.online.named_children(), objective=self.objective))
        for_muon = self.online.inner_weights() if settings.optimizer == "muon" else []
        self._optimizer = Optimizer(trained, settings, for_muon, self.online.dtype)
        self._metric_names = try_objective(config, spec)
        self._sums = torch.zeros(3 + len(self._metric_names), device=device)
        self._cut_off = torch.zeros((), device=device)
        """Summed over the updates since the target was last synced."""
        self._captured: Callable[[], Tensor] | None = None
        self._why_eager: str | None = None
        self._feeder = Feeder(self._batch_size, device)
        self._input: Rows | None = None

    def update(self, batch: Rows) -> Tensor:
        """One gradient step. Returns the TD errors, [batch], without waiting for the device."""
        most = self._config.learner.shift_pixels
        if most and self._spec.pixels:
            batch = batch._replace(observation=shifted_images(batch.observation, self._spec, most))
        terms = loss_of(self.objective, batch, self.online, self.target)
        losses = terms.loss
        if self._config.replay.priority_exponent:
            losses = self._importance_weights(batch.probability) * losses
        loss = losses.mean()
        self._optimizer.zero_grad()
        loss.backward()
        if self._is_rank:
            _average_over_ranks(self._optimizer.gradients())
        norm = self._optimizer.step()
        with torch.no_grad():
            q = torch.full_like(loss, torch.nan) if terms.q is None else terms.q.mean()
            own = [terms.metrics[name].float().mean() for name in self._metric_names]
            self._sums += torch.stack([loss, q, norm, *own])
            if terms.cut_off is not None:
                self._cut_off += terms.cut_off
        return terms.error.detach()

    def sample_and_update(self) -> Tensor:
        assert self.shard is not None
        batch = self.shard.sample(self._batch_size)
        error = self.update(batch)
        self.shard.set_errors(batch.key, error)
        return error

    def train(self, updates: int) -> LearnerReport:
        """Learns from the shard on this device."""
        if self._spec.pixels or self._device.type == "cuda":
            for _ in range(updates):
                self._run(self.sample_and_update)
            return self._report(updates)
        # On a CPU one draw takes a sixth as long as an MLP's update, and a larger one little more.
        assert self.shard is not None
        for done in range(0, updates, MAX_BATCHES_IN_DRAW):
            count = min(updates - done, MAX_BATCHES_IN_DRAW) * self._batch_size
            drawn = self.shard.sample(count, shuffled=True)
            self.shard.set_errors(drawn.key, self._update_on_each(split(drawn, self._batch_size)))
        return self._report(updates)

    def train_on(self, parts: Sequence[Rows]) -> tuple[LearnerReport, list[tuple]]:
        """Learns from a whole number of batches, drawn from several shards and shuffled.

        Also returns, for each part, its keys and TD errors.
        """
        batches, sources = self._feeder.deal(parts)
        on_device = self._update_on_each(batches)
        report = self._report(len(sources) // self._batch_size)
        errors = on_device.float().cpu().numpy()
        return report, [(part.key, errors[sources == index]) for index, part in enumerate(parts)]

    def weights(self) -> Weights:
        return to_arrays(self.online.state_dict())

    def state(self) -> tuple[Weights, Weights]:
        """The online network, and all else that an exact resume needs."""
        return self.weights(), to_arrays(self._training_state())

    def load(self, weights: Weights, training_state: Weights | None = None) -> None:
        """The inverse of `state`. With weights alone, the target starts as their copy."""
        self.online.load(weights)
        self._average.load_state_dict(self.online.state_dict())
        if training_state is not None:
            for name, tensor in self._training_state().items():
                tensor.copy_(as_tensor(training_state[name], self._device))
        self.target.load_state_dict(self._average.state_dict())

    def mutable_tensors(self) -> list[Tensor]:
        """Everything that an update changes."""
        tensors = [*self.online.state_dict().values(), *self._training_state().values()]
        tensors += [self._sums, self._cut_off]
        if self.shard is not None:
            priorities = self.shard.priorities
            tensors += [priorities.mass, priorities.segment_mass, priorities.largest]
        return tensors

    def _update_on_each(self, batches: Iterable[Rows]) -> Tensor:
        """Returns the TD errors, joined."""
        errors = []
        for batch in batches:
            if self._captured is None or self._input is None:
                self._input = batch
            else:
                torch._foreach_copy_(list(self._input), list(batch))
            errors.append(self._run(self._update_on_input).clone())
        return torch.cat(errors)

    def _update_on_input(self) -> Tensor:
        assert self._input is not None
        return self.update(self._input)

    def _run(self, update: Callable[[], Tensor]) -> Tensor:
        settings = self._config.learner
        if settings.lr_schedule != "constant":
            step = self._config.step_of_update(self.updates)
            self._optimizer.lr.fill_(scheduled_lr(settings, step))
        if self._device.type == "cuda" and settings.cuda_graph:
            if self._captured is None:
                state = self.mutable_tensors()
                self._captured, self._why_eager = captured_if_right(update, state, self._all_say)
            update = self._captured
        error = update()
        self.updates += 1
        if self.updates % settings.target_period_updates == 0:
            self._sync_target()
            if self._config.network.c51_widen:
                self._widen_atoms()
        return error

    def _sync_target(self) -> None:
        state = self.online.state_dict()
        if self._average is not self.target:
            tau = self._config.learner.target_tau
            for name, average in self._average.state_dict().items():
                if average.is_floating_point():
                    state[name] = average.lerp_(state[name], tau)
        self.target.load_state_dict(state)

    def _widen_atoms(self) -> None:
        """Doubles their range if it cut too many targets off. The target network keeps the old
        atoms for one more period, so that the online one learns the same values on the new."""
        if self._is_rank:
            _average_over_ranks([self._cut_off])
        share = self._cut_off / self._config.learner.target_period_updates
        self.online.atoms.mul_(torch.where(share > MAX_CUT_OFF_SHARE, 2, 1))
        self._cut_off.zero_()

    def _all_say(self, truth: bool) -> bool:
        """Whether it holds on every rank."""
        vote = torch.full((), int(truth), device=self._device)
        if self._is_rank:
            distributed.all_reduce(vote, distributed.ReduceOp.MIN)
        return bool(vote)

    def _importance_weights(self, probability: Tensor) -> Tensor:
        """(N · P) ** −β over its largest value in the whole batch, so N cancels."""
        smallest = probability.min()
        if self._is_rank:
            distributed.all_reduce(smallest, distributed.ReduceOp.MIN)
        return (smallest / probability) ** self._config.replay.importance_exponent

    def _training_state(self) -> dict[str, Tensor]:
        state = self._average.state_dict(prefix="target.")
        return state | self.objective.state_dict(prefix=STATE_PREFIX) | self._optimizer.state()

    def _report(self, updates: int) -> LearnerReport:
        if self._device.type == "cuda":
            wait_for_gpu()
        loss, q, grad_norm, *own = (self._sums / updates).tolist()
        self._sums.zero_()
        metrics = dict(zip(self._metric_names, own, strict=True))
        why_eager = self._why_eager
        self._why_eager = None
        return LearnerReport(loss, q, grad_norm, metrics, why_eager)


def _average_over_ranks(gradients: list[Tensor]) -> None:
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    distributed.all_reduce(flat)
    flat /= distributed.get_world_size()
    for gradient, mean in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(mean.view(gradient.shape))
