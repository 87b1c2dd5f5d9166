"""The agent: its network and its update rule."""

from typing import Literal

from pydantic import Field

from distributed_rl.config.fields import Count, Fraction, Positive, Section


class NetworkConfig(Section):
    hidden: Count | None = Field(None, le=16_384)
    """Units in a hidden layer. Unset: 512 after the CNN, 256 in the MLP's two layers."""
    dueling: bool = True
    """Learn a state value and advantages, not Q directly."""
    layer_norm: bool = True
    """Normalise the last hidden layer."""


class LearnerConfig(Section):
    batch_size: Count = Field(256, le=65_536)
    """Transitions in one update, over all learners."""
    lr: Positive = 2.5e-4
    """Adam's step size."""
    adam_epsilon: Positive | None = None
    """Adam's ε. Unset: 0.005 / batch_size."""
    gamma: Fraction = 0.99
    """Discount for each step."""
    n_step: Count = Field(3, le=100)
    """Rewards summed before the target bootstraps."""
    double: bool = True
    """Let the online network pick the target's action (double Q), not the target's own max."""
    loss: Literal["squared", "huber"] = "squared"
    """Penalty on the TD error."""
    max_grad_norm: Positive | None = 10.0
    """Clip the gradient to this norm."""
    target_period_updates: Count = 250
    """Updates between copies of the online network to the target network."""
    count: Count = Field(1, le=64)
    """Data-parallel learners, each with its own shards and its part of the batch."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to learn. auto: on a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Arithmetic of the CNN. auto: bfloat16 where the hardware has it."""
    cuda_graph: bool = True
    """On a GPU, capture the whole update as one CUDA graph."""
