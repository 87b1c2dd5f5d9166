"""The work that every peer does: the same games, network and textbook DQN constants.

The network is ours, plugged in where each peer takes a custom one. It gives them all
channels-last convolutions and bfloat16, which are faster than their stock networks' float32.
Settings for a GPU have been neither run nor tuned.
"""

import argparse

import gymnasium
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv
from harness import CORES, Settings
from torch import nn

CAPACITY = 100_000
MIN_STEPS = 1_000
EPSILON = 0.01
GAMMA = 0.99
LEARNING_RATE = 1e-4
TARGET_PERIOD_STEPS = 8_000


def machine_settings(flags: argparse.Namespace) -> Settings:
    """The settings that suit every peer on this machine; each script adds its own."""
    on_gpu = flags.device == "cuda"
    has_bfloat16 = on_gpu or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return {
        "envs": min(16 * CORES, 128) if flags.atari else 256,
        "torch_threads": CORES if flags.atari else min(CORES, 2),
        "bfloat16": flags.atari and has_bfloat16,
        "compile": True,
    }


def configure_torch(settings: Settings) -> None:
    """Set the thread count, and let a GPU use its fastest kernels."""
    torch.set_num_threads(settings["torch_threads"])
    torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else "highest")
    torch.backends.cudnn.benchmark = True


def make_envs(game: str, count: int, atari: bool, autoreset: AutoresetMode) -> VectorEnv:
    """Atari as ale-py's thread pool (84x84 grey, 4 stacked, skip 4, sticky); else Gymnasium's."""
    if not atari:
        return gymnasium.make_vec(game, count, "sync", {"autoreset_mode": autoreset})
    return AtariVectorEnv(
        game,
        count,
        num_threads=min(CORES, count),
        repeat_action_probability=0.25,
        noop_max=0,
        use_fire_reset=False,
        autoreset_mode=autoreset,
    )


class Trunk(nn.Module):
    """Every layer but the Q head: the Nature CNN for frame stacks, 2x256 for vectors."""

    def __init__(self, shape: tuple[int, ...], settings: Settings) -> None:
        super().__init__()
        self.images = len(shape) == 3
        self.bfloat16 = settings["bfloat16"]
        self.width = 512 if self.images else 256
        if self.images:
            self.layers = nn.Sequential(
                *(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU()),
                *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
                *(nn.Conv2d(64, 64, 3), nn.ReLU()),
                *(nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU()),
            )
        else:
            self.layers = nn.Sequential(
                nn.Linear(shape[0], 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
            )

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        """Map `[batch, *shape]` to `[batch, width]`."""
        if self.images:
            dtype = torch.bfloat16 if self.bfloat16 else torch.float32
            observations = observations.to(dtype, memory_format=torch.channels_last) / 255
        device = observations.device.type
        with torch.autocast(device, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False):
            return self.layers(observations).float()
