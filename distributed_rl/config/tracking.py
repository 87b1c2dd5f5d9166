"""Weights & Biases."""

from typing import Literal

from distributed_rl.config.fields import Section


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """auto: online when logged in, else offline in the run folder."""
    project: str = "distributed-rl"
    """The W&B project."""
