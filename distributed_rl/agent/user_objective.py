"""A user's own objective, named in `learner.objective` as module:Class."""

import copy
import pkgutil

import torch

from distributed_rl.agent.memory import Recalled
from distributed_rl.agent.network import QNetwork, Weights, load_arrays
from distributed_rl.agent.objective import Loss, Objective
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import blamed_on
from distributed_rl.replay.batch import Batch

TRIAL_BATCH = 3
STATE_PREFIX = "objective."


def build_objective(config: Config, network: QNetwork) -> Objective:
    name = config.learner.objective
    if name is None:
        return Objective(config, network)
    with blamed_on(f"learner.objective={name}: cannot import it"):
        kind = pkgutil.resolve_name(name)
        if not (isinstance(kind, type) and issubclass(kind, Objective)):
            raise TypeError("it is not a subclass of distributed_rl.Objective")
    with blamed_on(
        f"learner.objective={name}: cannot build it as {kind.__name__}(config, network)"
    ):
        return kind(config, network)


def try_objective(config: Config, spec: Spec, training_state: Weights | None = None) -> list[str]:
    """The names of its metrics, found by a trial on a network of its own.

    Raises `InputError` unless it gives a loss with a gradient, and takes the saved state.
    """
    if config.learner.objective is None:
        return []
    setting = f"learner.objective={config.learner.objective}"
    with torch.random.fork_rng(devices=[]):
        online = QNetwork(config, spec)
        objective = build_objective(config, online)
        with blamed_on(f"{setting}: cannot call it on a batch of {TRIAL_BATCH}"):
            target = copy.deepcopy(online).frozen()
            terms = objective(_blank_batch(spec, online, target), online, target)
            _check(terms)
            terms.loss.mean().backward()
    if training_state is not None:
        names = [name for name in training_state if name.startswith(STATE_PREFIX)]
        own = {name.removeprefix(STATE_PREFIX): training_state[name] for name in names}
        load_arrays(objective, own, setting)
    return list(terms.metrics)


def _check(terms: Loss) -> None:
    if not isinstance(terms, Loss):
        raise TypeError(f"it must return a distributed_rl.Loss, not a {type(terms).__name__}")
    for name, tensor in ("loss", terms.loss), ("error", terms.error):
        if tensor.shape != (TRIAL_BATCH,):
            raise TypeError(f"its {name} must have the shape [batch], not {list(tensor.shape)}")
    for name, metric in terms.metrics.items():
        if not torch.is_tensor(metric):
            raise TypeError(f"its metric {name!r} must be a tensor, not a {type(metric).__name__}")


def _blank_batch(spec: Spec, *networks: QNetwork) -> Batch:
    shape = (TRIAL_BATCH, spec.stack, *spec.frame_shape)
    blank = torch.zeros(shape, dtype=getattr(torch, spec.dtype.name))
    observation: torch.Tensor | Recalled = blank
    memory = networks[0].memory
    if memory:
        features = torch.zeros(TRIAL_BATCH, memory.features)
        observation = Recalled(dict.fromkeys(networks, features), lambda: blank)
    legal = torch.ones(TRIAL_BATCH, spec.actions, dtype=torch.bool)
    return Batch(
        observation=observation,
        action=torch.zeros(TRIAL_BATCH, dtype=torch.int64),
        reward=torch.zeros(TRIAL_BATCH),
        discount=torch.ones(TRIAL_BATCH),
        next_observation=observation,
        legal=legal,
        next_legal=legal,
        probability=torch.ones(TRIAL_BATCH),
        key=torch.arange(TRIAL_BATCH),
    )
