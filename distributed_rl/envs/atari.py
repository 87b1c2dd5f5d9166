"""Atari games on ale-py's threaded vector emulator."""

import numpy as np
from ale_py import ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv

from distributed_rl.config.env import EnvConfig
from distributed_rl.envs.vector import Tick, first_tick

JOYSTICK_ACTIONS = 18

ALEInterface.setLoggerMode(LoggerMode.Error)


class AtariVector:
    """A `VectorEnv` whose actions are joystick actions, numbered alike in every game."""

    def __init__(self, game: str, protocol: EnvConfig, seeds: np.ndarray, threads: int) -> None:
        self._emulators = AtariVectorEnv(
            game,
            len(seeds),
            num_threads=min(threads, len(seeds)),
            img_height=protocol.screen_size,
            img_width=protocol.screen_size,
            grayscale=protocol.grayscale,
            frameskip=protocol.frame_skip,
            maxpool=protocol.frame_skip > 1,
            repeat_action_probability=protocol.sticky_actions,
            max_num_frames_per_episode=protocol.max_frames,
            noop_max=protocol.noop_max,
            full_action_space=protocol.full_action_space,
            # We stack frames, clip rewards and watch lives ourselves: ale-py's clipping hides the
            # score, and its `episodic_life` restarts the whole game.
            stack_num=1,
            reward_clipping=False,
            episodic_life=False,
            use_fire_reset=False,
        )
        actions = [ale_action.value for ale_action in self._emulators.ale.get_action_set()]
        self.legal = np.isin(np.arange(JOYSTICK_ACTIONS), actions)
        # An index out of range would hang the emulator, so other actions map to the first, no-op.
        self._index_of_action = np.zeros(JOYSTICK_ACTIONS, np.int64)
        self._index_of_action[actions] = np.arange(len(actions))

        screens, info = self._emulators.reset(seed=np.asarray(seeds, np.int64))
        self._first: Tick | None = first_tick(_channels_first(screens))
        self._lives = info["lives"]

    def send(self, actions: np.ndarray) -> None:
        self._emulators.send(self._index_of_action[actions])

    def recv(self) -> Tick:
        if self._first is not None:
            tick = self._first
            self._first = None
            return tick
        screens, reward, terminated, truncated, info = self._emulators.recv()
        life_lost = info["lives"] < self._lives
        self._lives = info["lives"]
        return Tick(_channels_first(screens), reward, terminated, truncated, life_lost)


def _channels_first(screens: np.ndarray) -> np.ndarray:
    """[envs, 1, height, width] in grey stays; [envs, 1, height, width, 3] gets its 3 in front."""
    return screens if screens.ndim == 4 else np.moveaxis(screens[:, 0], -1, 1)
