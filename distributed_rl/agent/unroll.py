"""Learning from sequences: each network reads them in order, and any objective gets the steps."""

import torch
from torch import Tensor

from distributed_rl.agent.memory import Past, Recalled
from distributed_rl.agent.network import QNetwork
from distributed_rl.agent.objective import Loss, Objective
from distributed_rl.replay.batch import Batch
from distributed_rl.replay.sequences import Sequences, mixed_priority


def loss_of(
    objective: Objective, batch: Batch | Sequences, online: QNetwork, target: QNetwork
) -> Loss:
    """With a row for each of the batch's: a transition, or a sequence."""
    if isinstance(batch, Batch):
        return objective(batch, online, target)
    steps = transitions(batch, objective.config.burn_in_steps, online, target)
    terms = objective(steps, online, target)
    is_step = batch.is_step

    def of_steps(values: Tensor) -> Tensor:
        return torch.where(is_step, values.view(is_step.shape), 0)

    q = None if terms.q is None else of_steps(terms.q).sum(1) / is_step.sum(1)
    priority = mixed_priority(of_steps(terms.error.detach()).abs(), is_step)
    return terms._replace(loss=of_steps(terms.loss).mean(1), error=priority, q=q, prediction=None)


def transitions(sequences: Sequences, burn_in: int, online: QNetwork, target: QNetwork) -> Batch:
    """The steps after the burn-in, [sequences × steps].

    Both networks start from the worker's stored state. It is stale, so they first read the burn-in
    without learning from it.
    """
    states = dict.fromkeys([online, target], sequences.state)
    if burn_in:
        with torch.no_grad():
            _read(sequences, slice(burn_in), states)
    features = _read(sequences, slice(burn_in, None), states)
    observation = sequences.observation[:, burn_in:]
    legal = sequences.legal[:, burn_in:]
    count, steps = sequences.action.shape
    rows = torch.arange(count, device=legal.device)[:, None]

    def at(times: Tensor) -> tuple[Recalled, Tensor]:
        def pick(values: Tensor) -> Tensor:
            return values[rows, times].flatten(0, 1)

        picked = {network: pick(values) for network, values in features.items()}
        return Recalled(picked, lambda: pick(observation)), pick(legal)

    now, legal_now = at(torch.arange(steps, device=legal.device))
    with torch.no_grad():
        later, legal_later = at(sequences.later)
    return Batch(
        observation=now,
        action=sequences.action.flatten(),
        reward=sequences.reward.flatten(),
        discount=sequences.discount.flatten(),
        next_observation=later,
        legal=legal_now,
        next_legal=legal_later,
        probability=sequences.probability[:, None].expand(-1, steps).flatten(),
        key=sequences.key[:, None].expand(-1, steps).flatten(),
    )


def _read(
    sequences: Sequences, times: slice, states: dict[QNetwork, Tensor]
) -> dict[QNetwork, Tensor]:
    """Each network's features, [sequences, times, features]. It moves their `states` on."""
    # All the frames are one batch, so that a CPU computes the patches that they share once.
    observation = next(iter(states)).prepare(sequences.observation[:, times].flatten(0, 1))
    facts = (sequences.first, sequences.previous_action, sequences.previous_reward)
    first, action, reward = (fact[:, times] for fact in facts)
    features = {}
    for network, state in states.items():
        past = Past(first, action, reward, state)
        features[network], states[network] = network.remember(observation, past)
    return features
