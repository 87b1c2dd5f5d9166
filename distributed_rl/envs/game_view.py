"""How a game's observations and actions look from a user's own Gymnasium loop."""

from typing import NamedTuple

import numpy as np
from gymnasium import Space, spaces

from distributed_rl.config.env import EnvConfig
from distributed_rl.envs.actions import Actions
from distributed_rl.envs.gym import GymGame
from distributed_rl.envs.observations import MASK_KEY, Encoder, Path
from distributed_rl.envs.spec import Spec, open_game
from distributed_rl.errors import InputError


class GameView(NamedTuple):
    encoder: Encoder
    actions: Actions
    outputs: list[int]
    """The network's, for each of the game's actions."""

    def array_spaces(self) -> dict[Path, Space]:
        """The parts of an observation that the agent uses: what it sees, and any mask."""
        encoder = self.encoder
        used = {(MASK_KEY,), *(reader.path for reader in encoder.readers)}
        found = {path: space for path, space in encoder.leaves.items() if path in used}
        for space in found.values():
            if space.shape is None:  # format version 1 flattened text too
                raise InputError(f"the agent sees a {type(space).__name__}, which is not an array")
        return found


def view_of(game: str, protocol: EnvConfig, spec: Spec) -> GameView:
    env = open_game(game, protocol, spec, seed=0)
    env.close()
    if isinstance(env, GymGame):
        return GameView(env.encoder, env.actions, list(env.names))
    channels, *sides = spec.frame_shape
    screen = spaces.Box(0, 255, sides if channels == 1 else [*sides, channels], np.uint8)
    return GameView(Encoder(screen), Actions(spaces.Discrete(len(env.names))), list(env.names))


def stack_axis(protocol: EnvConfig, spec: Spec) -> tuple[int, ...]:
    """The axis that comes before each part's own, if observations are stacks of frames."""
    is_asked = len(spec.frame_shape) == 3 and protocol.frame_stack
    return (spec.stack,) if spec.stack > 1 or is_asked else ()
