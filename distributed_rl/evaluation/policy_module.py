"""A policy as a torch module, which takes observations as the environment gives them."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from distributed_rl.agent.memory import Past, Recalled
from distributed_rl.agent.parts import Parts
from distributed_rl.agent.plain_network import plain_network
from distributed_rl.agent.user_trunk import UserTrunk
from distributed_rl.envs.game_view import GameView, stack_axis
from distributed_rl.envs.observations import MASK_KEY, Reader, one_hot_choices, value_at
from distributed_rl.errors import InputError
from distributed_rl.runs.checkpoint import Checkpoint


class PolicyModule(nn.Module):
    """Q-values for a batch of what a `Policy` takes. It keeps no state between calls."""

    outputs: Tensor
    """The network's output for each of the game's actions."""
    owners: Tensor
    """The game's action for each of the network's outputs, or the one after the last for none."""

    def __init__(self, saved: Checkpoint, view: GameView) -> None:
        super().__init__()
        view.array_spaces()  # refuses what cannot be a tensor
        self._spec = saved.spec
        self._actions = view.actions
        self._has_own_mask = view.encoder.has_mask
        self._stack_axis = stack_axis(saved.config.env, saved.spec)
        self._encoders = [PartEncoder(each, self._stack_axis) for each in view.encoder.readers]
        self.encoders = nn.ModuleList(self._encoders)
        self.network = plain_network(saved.config, saved.spec, saved.network)
        self.state_shape: tuple[int, ...] | None = None
        """With memory: that of one row's state."""
        if saved.config.network.has_memory:
            self.state_shape = Past.none(saved.config, saved.spec, 1).state.shape[1:]
        owners = torch.full([saved.spec.actions], len(view.outputs))
        owners[view.outputs] = torch.arange(len(view.outputs))
        self.register_buffer("outputs", torch.tensor(view.outputs), persistent=False)
        self.register_buffer("owners", owners, persistent=False)
        self.eval()

    def forward(
        self,
        observation: Any,
        action_mask: Tensor | None = None,
        state: Tensor | None = None,
        previous_action: Tensor | None = None,
        previous_reward: Tensor | None = None,
        episode_start: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """[batch, actions], with −∞ for an illegal action; with memory, also the next state.

        `observation` is a tensor, or tensors in the dictionaries and tuples of its space. The rest
        after `action_mask` are for memory: without a `state`, every row begins an episode.
        `previous_action` is a column of the Q-values.
        """
        features = self._features(observation)
        if action_mask is None and self._has_own_mask:
            action_mask = observation[MASK_KEY]
            action_mask = action_mask[:, -1] if self._stack_axis else action_mask
        legal = self._legal(action_mask, features)
        if self.network.memory is None:
            return self._q_values(features, legal)
        past = self._past(features, state, previous_action, previous_reward, episode_start)
        features, state = self.network.memory(features[:, None], past)
        return self._q_values(features[:, 0], legal), state

    def _features(self, observation: Any) -> Tensor:
        stacks = [encoder.stack_in(observation) for encoder in self._encoders]
        parts = [encoder(stack) for encoder, stack in zip(self._encoders, stacks, strict=True)]
        if self._spec.stack > 1 and not all(encoder.keeps_zeros for encoder in self._encoders):
            is_padding = _is_padding(stacks)
            parts = [part.masked_fill(is_padding, 0) for part in parts]
        parts = [
            part.reshape(-1, self._spec.stack, *encoder.part.shape)
            for encoder, part in zip(self._encoders, parts, strict=True)
        ]
        trunk = self.network.trunk
        if self._spec.parts and isinstance(trunk, Parts | UserTrunk):
            return trunk.of_parts(parts)
        return trunk(torch.cat(parts, 2))

    def _legal(self, mask: Tensor | None, features: Tensor) -> Tensor:
        """bool [batch, the network's outputs]"""
        allowed = features.new_ones(features.shape[0], len(self._actions))
        if mask is not None:
            mask = mask.flatten(1)
            for entries in self._actions.mask_entries(int(mask.shape[1])).tolist():
                allowed = allowed * mask.float()[:, entries]
        return functional.pad(allowed, (0, 1)).index_select(1, self.owners) != 0

    def _past(
        self,
        features: Tensor,
        state: Tensor | None,
        action: Tensor | None,
        reward: Tensor | None,
        first: Tensor | None,
    ) -> Past:
        assert self.state_shape is not None
        zeros = features.new_zeros(features.shape[0], 1)
        if state is None:
            state = features.new_zeros(features.shape[0], *self.state_shape)
            return Past(zeros == 0, zeros, zeros, state)
        if action is None or reward is None:
            raise InputError("with a state, give the previous_action and the previous_reward too")
        first = zeros if first is None else first[:, None]
        output = self.outputs.index_select(0, action.masked_fill(first[:, 0].bool(), 0))
        return Past(first.bool(), output[:, None], reward.float()[:, None], state)

    def _q_values(self, features: Tensor, legal: Tensor) -> Tensor:
        read = Recalled({self.network: features}, lambda: features)
        return self.network(read, legal).index_select(1, self.outputs)


class PartEncoder(nn.Module):
    """Does to a batch of stacks what a `Reader` does to one value."""

    scale: Tensor | None
    sources: Tensor | None
    """For each place of a one-hot code: which of the part's numbers it is about."""
    choices: Tensor | None
    """For each place of a one-hot code: the value that sets it."""

    def __init__(self, reader: Reader, stack_axis: tuple[int, ...]) -> None:
        super().__init__()
        self.part = reader.part
        self.keeps_zeros = not (reader.is_one_hot or reader.bounds)
        self._path = reader.path
        self._bounds = reader.bounds
        self._channels_last = reader.channels_last
        self._shape = (*stack_axis, *(reader.space.shape or ()))
        self._stack = math.prod(stack_axis)
        self._size = math.prod(reader.space.shape or ())
        scale = sources = choices = None
        if reader.scale is not None:
            scale = torch.tensor(reader.scale).flatten()
        if reader.is_one_hot:
            each = one_hot_choices(reader.space)
            sources = torch.tensor(np.repeat(np.arange(len(each)), list(map(len, each))))
            choices = torch.tensor(np.concatenate(each))
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("sources", sources, persistent=False)
        self.register_buffer("choices", choices, persistent=False)

    def stack_in(self, observation: Any) -> Tensor:
        """This part of a batch, as [batch, stack, numbers]."""
        values = value_at(observation, self._path)
        is_batch = isinstance(values, Tensor) and values.ndim == 1 + len(self._shape)
        if not (is_batch and (torch.jit.is_tracing() or values.shape[1:] == self._shape)):
            given = f"{type(values).__name__} of shape {list(getattr(values, 'shape', []))}"
            wanted = ", ".join(map(str, ["batch", *self._shape]))
            name = self.part.name or "observation"
            raise InputError(f"expected {name} as a tensor of shape [{wanted}], not a {given}")
        values = values.float() if self.choices is None else values.long()
        return values.reshape(-1, self._stack, self._size)

    def forward(self, values: Tensor) -> Tensor:
        """[batch, stack, numbers] to [batch, stack, the part's numbers], in float32."""
        if self.sources is not None and self.choices is not None:
            return (values.index_select(2, self.sources) == self.choices).float()
        if self.scale is not None:
            values = values / self.scale
        if self._bounds:
            low, high = self._bounds
            values = (values - low) * (255 / (high - low))
            # The gradient is that of the values before they are rounded.
            values = values + (values.round().clamp(0, 255) - values).detach()
        if self._channels_last:
            maps = values.reshape(-1, *self._shape[-3:]).permute(0, 3, 1, 2)
            values = maps.reshape(-1, self._stack, self._size)
        return values.clone()  # a trunk may change its input in place


def _is_padding(stacks: list[Tensor]) -> Tensor:
    """[batch, stack, 1]: the leading frames that are all zeros, except for the newest frame."""
    nonzero = torch.cat([(stack[:, :-1] != 0).float() for stack in stacks], 2).sum(2, keepdim=True)
    return functional.pad(nonzero, (0, 0, 0, 1), value=1).cumsum(1) == 0
