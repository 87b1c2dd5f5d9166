import os

import pytest

from distributed_rl import ray_session

os.environ.pop("RAY_ADDRESS", None)
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"


@pytest.fixture(scope="module")
def local_ray():
    """One private Ray for a whole test file."""
    with ray_session.connect():
        yield
