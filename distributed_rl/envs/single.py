"""One Atari game at a time, on the caller's own thread."""

from typing import Any

import numpy as np
from ale_py import ALEInterface, roms

from distributed_rl import games
from distributed_rl.config.env import EnvConfig
from distributed_rl.envs.atari import JOYSTICK_ACTIONS
from distributed_rl.envs.screen import Scaler
from distributed_rl.envs.vector import Step, Tick, first_tick

Screens = tuple[np.ndarray, np.ndarray]


class AtariGame:
    """Frame for frame Gymnasium's `AtariPreprocessing` after `reset(seed=seed)`, but faster."""

    def __init__(self, game: str, protocol: EnvConfig, seed: int, filming: bool = False) -> None:
        rom, options = games.split(game)
        noop_seed, emulator_seed = np.random.SeedSequence(seed).generate_state(2)
        self._protocol = protocol
        self._rng = np.random.default_rng(int(noop_seed))
        self._emulator = emulator = ALEInterface()
        emulator.setInt("random_seed", int(emulator_seed.astype(np.int32)))
        emulator.setInt("max_num_frames_per_episode", protocol.max_frames)
        emulator.setFloat("repeat_action_probability", protocol.sticky_actions)
        emulator.loadROM(str(roms.get_rom_path(rom)))
        if "mode" in options:
            emulator.setMode(options["mode"])
        if "difficulty" in options:
            emulator.setDifficulty(options["difficulty"])

        full = protocol.full_action_space
        actions = emulator.getLegalActionSet() if full else emulator.getMinimalActionSet()
        self._actions = {ale_action.value: ale_action for ale_action in actions}
        self.names = {ale_action.value: ale_action.name for ale_action in actions}
        """The network's outputs that are actions here, in the order of Gymnasium's actions."""
        self.legal = np.isin(np.arange(JOYSTICK_ACTIONS), list(self.names))
        self.info: dict[str, float] = {}
        self._grab: Any = (
            emulator.getScreenGrayscale if protocol.grayscale else emulator.getScreenRGB
        )
        self._screens = (self._grab(), self._grab())
        self._scale = Scaler(self._screens[0].shape, protocol.screen_size)
        self._images = (emulator.getScreenRGB(), emulator.getScreenRGB()) if filming else None

    def reset(self) -> np.ndarray:
        emulator = self._emulator
        most = self._protocol.noop_max
        emulator.reset_game()
        for _ in range(self._rng.integers(1, most + 1) if most else 0):
            emulator.act(self._actions[0])
            if emulator.game_over():
                emulator.reset_game()
        self._capture(0)
        self._capture(1)
        return self._frame()

    def step(self, action: int) -> Step:
        emulator = self._emulator
        ale_action = self._actions[action]
        reward = 0
        for frames_left in reversed(range(self._protocol.frame_skip)):
            reward += emulator.act(ale_action)
            if frames_left < 2:
                self._capture(frames_left)
        terminated = emulator.game_over(with_truncation=False)
        return self._frame(), reward, terminated, emulator.game_truncated() and not terminated

    def lives(self) -> int:
        return self._emulator.lives()

    def image(self) -> np.ndarray:
        """[height, width, 3], when filming. Many sprites show only in every other frame."""
        assert self._images is not None
        return np.maximum(*self._to_pool(self._images))

    def close(self) -> None:
        del self._emulator, self._grab

    def _capture(self, place: int) -> None:
        self._grab(self._screens[place])
        if self._images is not None:
            self._emulator.getScreenRGB(self._images[place])

    def _to_pool(self, screens: Screens) -> Screens:
        last, before = screens
        return last, before if self._protocol.frame_skip > 1 else last

    def _frame(self) -> np.ndarray:
        return self._scale(*self._to_pool(self._screens))


class SerialVectorEnv:
    """A `VectorEnv` that steps its environments one after another."""

    def __init__(self, envs: list[AtariGame]) -> None:
        self._envs = envs
        self.legal = envs[0].legal
        self._tick = first_tick(np.array([env.reset() for env in envs]))
        self._lives = np.array([env.lives() for env in envs])

    def send(self, actions: np.ndarray) -> None:
        ended = (self._tick.terminated | self._tick.truncated).tolist()
        steps = [
            (env.reset(), 0.0, False, False) if over else env.step(action)
            for env, over, action in zip(self._envs, ended, actions.tolist(), strict=True)
        ]
        frames, rewards, terminated, truncated = map(np.array, zip(*steps, strict=True))
        lives = np.array([env.lives() for env in self._envs])
        self._tick = Tick(frames, rewards.astype(float), terminated, truncated, lives < self._lives)
        self._lives = lives

    def recv(self) -> Tick:
        return self._tick
