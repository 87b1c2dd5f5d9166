"""A checkpoint as a function from observations to actions. It runs on a CPU, without Ray."""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distributed_rl.agent.inference import CPU, Inference
from distributed_rl.agent.memory import Past
from distributed_rl.envs.game_view import GameView, stack_axis, view_of
from distributed_rl.envs.observations import MASK_KEY, Encoder, Reader
from distributed_rl.errors import InputError
from distributed_rl.evaluation.play import History
from distributed_rl.evaluation.policy_module import PolicyModule
from distributed_rl.evaluation.selection import select_game
from distributed_rl.games import name_of
from distributed_rl.runs import checkpoint as checkpoints
from distributed_rl.runs.checkpoint import Checkpoint
from distributed_rl.runs.lookup import find_checkpoint

NEAR_TIE = 1e-4
"""Relative to the Q-values: far above what the size of a batch does to float32 rounding."""
NO_REWARD = "this agent learned seeing its last reward, which counts as 0 without reward=..."


class Greedy:
    """Q-values whose best action depends neither on the rest of the batch nor on the device."""

    def __init__(self, saved: Checkpoint, device: torch.device = CPU) -> None:
        def load(device: torch.device) -> Inference:
            infer = Inference(saved.config, saved.spec, device, torch.float32, exploring=False)
            infer.load(saved.network)
            return infer

        self._settle = load(CPU)
        self._no_past = None
        if saved.config.network.has_memory:
            self._no_past = Past.none(saved.config, saved.spec, 1)
            device = CPU
        self._infer = self._settle
        with contextlib.suppress(RuntimeError):  # the CPU takes the same actions
            self._infer = self._settle if device == CPU else load(device)

    def __call__(
        self, observation: np.ndarray, legal: np.ndarray, histories: Sequence[History] = ()
    ) -> np.ndarray:
        """[batch, actions], with −∞ where `legal` is false."""
        if self._no_past:  # one by one, since a state would carry a batch's rounding on
            rows = zip(observation[:, None], legal[:, None], histories, strict=True)
            return np.concatenate([self._remembering(*row) for row in rows])
        try:
            q = self._infer(observation, legal)
        except RuntimeError:  # as a rule, a GPU that others have filled meanwhile
            self._infer = self._settle
            q = self._infer(observation, legal)
        if len(q) > 1 or self._infer is not self._settle:
            # The order of sums varies, so a near tie is settled as it would be alone on a CPU.
            best = q.max(1, keepdims=True)
            rivals = (q >= best - NEAR_TIE * np.maximum(np.abs(best), 0.1)).sum(1)
            for row in np.flatnonzero(rivals > 1):
                q[row] = self._settle(observation[row : row + 1], legal[row : row + 1])[0]
        return q

    def _remembering(
        self, observation: np.ndarray, legal: np.ndarray, history: History
    ) -> np.ndarray:
        assert self._no_past is not None
        first = np.array([history.state is None])
        if history.state is None:
            history.state = self._no_past.state.copy()
        reward = np.array([history.reward], np.float32)
        past = Past(first, np.array([history.action]), reward, history.state)
        return self._infer(observation, legal, past)


class Policy:
    """Call it on one observation for an action, or on a batch for an array of them.

    Stacked frames come as from `FrameStackObservation(env, n, padding_type="zero")`.

    With memory, each call is the next step of an episode, or of one for each row of a batch. Give
    it the `reward` of the step before, and call `reset` when an episode begins.
    """

    def __init__(self, saved: Checkpoint, game: str | None = None) -> None:
        self.config = saved.config
        self.trained_on = saved.trained_on
        self.game = game or (saved.config.games[0] if len(saved.config.games) == 1 else None)
        self._saved = saved
        self._greedy = Greedy(saved)
        self._views: dict[str | None, GameView] = {}
        self._histories: list[History] = []
        self._stack_axis = stack_axis(saved.config.env, saved.spec)
        if game:
            self._view(game)

    def __call__(
        self, observation: Any, game: str | None = None, action_mask: Any = None, reward: Any = None
    ) -> Any:
        """The greedy action among the legal ones, as the game's Gymnasium environment takes it."""
        best = self.q_values(observation, game, action_mask, reward).argmax(-1)
        actions = self._view(game or self.game).actions
        return np.array([actions[each] for each in best]) if best.ndim else actions[best]

    @functools.cached_property
    def module(self) -> PolicyModule:
        """A copy of the network as a torch module, from a batch of observations to Q-values."""
        return PolicyModule(self._saved, self._view(self.game))

    def reset(self, rows: Any = None) -> None:
        """Forgets the episode. In a batch, `rows` picks those that begin: a mask, or indices."""
        if rows is None:
            self._histories = []
        elif self._histories:
            for row in np.atleast_1d(np.arange(len(self._histories))[rows]):
                self._histories[row] = History()

    def q_values(
        self, observation: Any, game: str | None = None, action_mask: Any = None, reward: Any = None
    ) -> np.ndarray:
        """One for each of the game's actions, −∞ if it is illegal: [actions], or [batch, actions].

        A `Dict` observation's own `action_mask` is used unless another is given.
        """
        view = self._view(game or self.game)
        values = view.encoder.pick(observation)
        is_one = self._is_one(view.encoder.readers[0], values[0])
        rows = [values] if is_one else list(zip(*values, strict=True))
        stacks = np.array([self._stack(view.encoder, row) for row in rows])
        if action_mask is None and view.encoder.has_mask:
            action_mask = np.asarray(observation[MASK_KEY])
            if self._stack_axis:
                action_mask = action_mask.take(-1, axis=0 if is_one else 1)

        legal = np.zeros((len(rows), self._saved.spec.actions), bool)
        if action_mask is None:
            legal[:, view.outputs] = True
        else:
            legal[:, view.outputs] = _legal(
                view, [action_mask] if is_one else action_mask, len(rows)
            )
        histories = self._recall(len(rows), reward) if self.config.network.has_memory else []
        q = self._greedy(stacks, legal, histories)
        for history, values in zip(histories, q, strict=False):
            history.action = int(values.argmax())
        return q[0, view.outputs] if is_one else q[:, view.outputs]

    def _recall(self, count: int, reward: Any) -> list[History]:
        """The episodes so far, with their last rewards."""
        self._histories = self._histories or [History() for _ in range(count)]
        if len(self._histories) != count:
            known = len(self._histories)
            raise InputError(f"the policy remembers {known} episode(s), not {count}: call reset()")
        if reward is None and any(history.state is not None for history in self._histories):
            warnings.warn(NO_REWARD, stacklevel=2)
        rewards = np.ravel(0 if reward is None else reward)
        if len(rewards) not in (1, count):
            raise InputError(f"expected a reward for each of {count} observations")
        for history, last in zip(self._histories, np.broadcast_to(rewards, count), strict=True):
            history.reward = float(last)
        return self._histories

    def _is_one(self, reader: Reader, value: Any) -> bool:
        """Whether it is one observation and not a batch, going by its first part."""
        space = reader.space
        array = np.asarray(value)
        shape = (*self._stack_axis, *(space.shape or ()))
        fits = array.shape == shape or (array.ndim > 0 and array.shape[1:] == shape)
        if not fits or (reader.part.kind == "image" and space.dtype == np.uint8 != array.dtype):
            raise InputError(
                f"expected a {space.dtype} {reader.part.name or 'observation'} of shape {shape}, "
                f"or a batch of them, not {array.dtype} of shape {array.shape}"
            )
        return array.shape == shape

    def _stack(self, encoder: Encoder, values: Sequence[Any]) -> np.ndarray:
        """[stack, *frame_shape], from a value for each part."""
        frames = list(zip(*values, strict=True)) if self._stack_axis else [tuple(values)]
        stack = np.zeros((len(frames), *encoder.frame_shape), self._saved.spec.dtype)
        is_padding = True  # its frames are all zeros, which the encoding of zeros may not be
        for place, frame in enumerate(frames):
            is_padding = is_padding and place < len(frames) - 1 and not any(map(np.any, frame))
            if not is_padding:
                stack[place] = encoder.join(frame)
        return stack

    def __reduce__(self) -> tuple:
        return Policy, (self._saved, self.game)

    def _view(self, name: str | None) -> GameView:
        if name not in self._views:
            self._views[name] = self._open(name)
        return self._views[name]

    def _open(self, name: str | None) -> GameView:
        if name is None:
            raise InputError("this checkpoint plays several games; say which, with game=...")
        return view_of(select_game(name, self._saved), self.config.env, self._saved.spec)


def _legal(view: GameView, masks: Sequence[Any], count: int) -> np.ndarray:
    if len(masks) != count:
        raise InputError(f"expected an action_mask for each of {count} observations")
    try:
        legal = np.array([view.actions.legal(mask) for mask in masks])
    except InputError as error:
        raise InputError(f"the policy was given {error}") from None
    if not legal.any(1).all():
        raise InputError("the action_mask leaves no legal action")
    return legal


def load_policy(checkpoint: str | Path, game: Any = None) -> Policy:
    """The greedy policy of a checkpoint, or of a run folder's latest.

    `game` decides which actions there are. It is needed only if the run trained on several games,
    or to play another.
    """
    return Policy(checkpoints.read(find_checkpoint(checkpoint)), name_of(game))
