import os

import pytest
import torch

from distributed_rl import ray_session
from distributed_rl.config import loading
from distributed_rl.config.training import Config

os.environ.pop("RAY_ADDRESS", None)
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
torch.set_num_threads(1)  # more only slow the tests down on a busy machine


@pytest.fixture(scope="module")
def local_ray():
    """One private Ray for a whole test file."""
    with ray_session.connect():
        yield


@pytest.fixture
def configure():
    """`configure("classic", {"learner.lr": 1}, seed=2)` gives the settings that these stack to."""
    return lambda *sources, **settings: loading.load(Config, [*sources, settings])
