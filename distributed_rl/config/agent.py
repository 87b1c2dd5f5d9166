"""The agent: its network and its update rule."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from distributed_rl.config.fields import (
    Count,
    Fraction,
    Incidental,
    Positive,
    Section,
    Whole,
    check_import_name,
)


class NetworkConfig(Section):
    trunk: str = "cnn"
    """cnn or impala for images (vectors get an MLP), or your own network as module:Class."""
    hidden: Count | None = Field(None, le=16_384)
    """Units in a hidden layer. Unset: 512 after the CNN, 256 in the MLP's two layers."""
    motion_gain: Positive = Field(1.0, le=100)
    """Amplify what differs between the frames of a stack, in the first layer of the cnn trunk."""
    cnn_last_filters: Count = Field(64, le=512)
    """Filters in the cnn trunk's third layer. The hidden layer's size is in proportion."""
    standardize: bool = False
    """Scale each number of a vector by its mean and spread so far, so its unit does not matter."""
    memory: Literal["none", "lstm"] = "none"
    """lstm: remember the episode so far, in as many units as `hidden`, and learn from sequences."""
    dueling: bool = True
    """Learn a state value and advantages, not Q directly."""
    two_streams: bool = False
    """Give the value and the advantages a hidden layer each, not one to share."""
    layer_norm: bool = True
    """Normalise the last hidden layer."""
    head: Literal["scalar", "hl_gauss", "c51", "quantile", "iqn"] = "scalar"
    """Learn a return's mean, as a number or over atoms; the atoms' probabilities; or quantiles."""
    noisy: bool = False
    """Explore through learned noise in the layers after the trunk."""
    noisy_sigma: Positive = Field(0.5, le=100)
    """The noise's first scale, times the square root of a layer's inputs."""
    value_rescaling: bool = False
    """Learn values squashed to about their square root, for rewards that are not clipped."""
    impala_width: Count = Field(2, le=16)
    """Multiplies the IMPALA trunk's 16, 32 and 32 channels."""
    impala_pool: Count | None = 6
    """Max-pool the IMPALA trunk's output to a square of this side. Unset: keep all of it."""
    impala_spectral_norm: bool = True
    """Divide each residual convolution by its largest singular value."""
    impala_layer_norm: bool = False
    """Normalise each of the IMPALA trunk's three stages before its residual blocks."""
    c51_atoms: Annotated[Count, Field(ge=2, le=512)] = 51
    """Evenly spaced returns that c51 and hl_gauss give probabilities to."""
    c51_min: float | None = Field(None, ge=-1e9)
    """C51's lowest atom. Unset: -10 for images, -100 for vectors."""
    c51_max: float | None = Field(None, le=1e9)
    """C51's highest atom. Unset: 10 for images, 100 for vectors."""
    c51_widen: bool = False
    """Double the range while targets fall beyond it. Unset: for unclipped rewards with no range."""
    quantiles: Count | None = Field(None, le=512)
    """Quantiles learned for each action. Unset: 200 fixed ones, or 8 drawn by IQN."""
    iqn_cosines: Annotated[Count, Field(ge=2, le=1024)] = 64
    """Cosines that tell IQN which quantile to give."""

    @property
    def own_trunk(self) -> bool:
        return self.trunk not in ("cnn", "impala")

    @property
    def has_memory(self) -> bool:
        return self.memory != "none"

    @property
    def has_atoms(self) -> bool:
        return self.head in ("c51", "hl_gauss")

    @property
    def quantile_count(self) -> int:
        return self.quantiles or (8 if self.head == "iqn" else 200)

    def hidden_units(self, pixels: bool) -> int:
        return self.hidden or (512 if pixels else 256)

    def c51_range(self, pixels: bool) -> tuple[float, float]:
        if self.c51_min is None or self.c51_max is None:
            return (-10, 10) if pixels else (-100, 100)
        return self.c51_min, self.c51_max

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.own_trunk:
            check_import_name("network.trunk", self.trunk, "cnn, impala or module:Class")
        if self.trunk != "impala":
            _refuse_unused(self, "network.impala_", "network.trunk=impala")
        if not self.has_atoms:
            _refuse_unused(self, "network.c51_", "network.head=c51 or hl_gauss")
        if self.head != "iqn":
            _refuse_unused(self, "network.iqn_", "network.head=iqn")
        if self.head not in ("quantile", "iqn"):
            _refuse_unused(self, "network.quantiles", "network.head=quantile or iqn")
        if not self.noisy:
            _refuse_unused(self, "network.noisy_", "network.noisy=true")
        if not self.dueling:
            _refuse_unused(self, "network.two_streams", "network.dueling=true")
        if (self.c51_min is None) != (self.c51_max is None):
            raise ValueError("set both of network.c51_min and network.c51_max, or neither")
        low, high = self.c51_range(pixels=True)
        if high - low <= 1e-3 * max(abs(low), abs(high), 1e-3):  # float32 must tell atoms apart
            raise ValueError(f"network.c51_max={high:g} must be well above network.c51_min={low:g}")
        return self


class LearnerConfig(Section):
    batch_size: Count = Field(256, le=65_536)
    """Transitions in one update, over all learners. With memory, a whole number of sequences."""
    optimizer: Literal["adam", "muon"] = "adam"
    """muon: orthogonalise the steps of the trunk's and the hidden layer's weights."""
    lr: Positive = 2.5e-4
    """The learning rate, at the start of its schedule."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls."""
    lr_schedule_steps: Count = 50_000_000
    """Steps over which it falls. Unset: total_steps, as it was when the run began."""
    final_lr_fraction: Fraction = 0.02
    """The part of lr that is left at the end of the schedule, and from then on."""
    weight_decay: Fraction = 0.0
    """Each update shrinks every parameter by this, times the learning rate, as in AdamW."""
    adam_epsilon: Positive | None = None
    """Adam's ε. Unset: 0.005 / batch_size."""
    zero_head: bool = False
    """Start the last layer at zero, so that the target's max has no noise to pick from."""
    shift_pixels: Whole = Field(0, le=16)
    """Move half of the batches of images at random, by up to this many pixels each way."""
    gamma: Fraction = 0.99
    """Discount for each step."""
    n_step: Count = Field(3, le=100)
    """Rewards summed before the target bootstraps."""
    double: bool = True
    """Let the online network pick the target's action (double Q), not the target's own max."""
    loss: Literal["squared", "huber"] = "squared"
    """Penalty on a scalar head's TD error."""
    quantile_kappa: float = Field(1.0, ge=0)
    """Errors below this get a squared penalty from quantile heads. 0 gives exact quantiles."""
    munchausen: bool = False
    """Add the action's scaled log-policy to the reward, and bootstrap from a softmax policy."""
    munchausen_alpha: Fraction = 0.9
    """Weight of the log-policy."""
    munchausen_tau: float = Field(0.03, ge=1e-6)
    """Temperature of the softmax."""
    munchausen_policy: Literal["online", "target"] = "online"
    """The network that gives the log-policy. The target costs one more forward pass."""
    objective: str | None = None
    """Your own loss, or ours with your own terms, as module:Class."""
    max_grad_norm: Positive | None = 10.0
    """Clip the gradient to this norm."""
    target_period_updates: Count = 250
    """Updates between copies of the online network to the target network."""
    target_tau: Positive = Field(1.0, le=1)
    """How far each copy moves the target. Below 1, the target is a moving average."""
    count: Incidental[Count] = Field(1, le=64)
    """Data-parallel learners, each with its own shards and its part of the batch."""
    device: Incidental[Literal["auto", "cpu", "cuda"]] = "auto"
    """Where to learn. auto: on a GPU if there is one."""
    precision: Incidental[Literal["auto", "float32", "bfloat16"]] = "auto"
    """Arithmetic of the large layers. auto: bfloat16 where the hardware has it."""
    cuda_graph: Incidental[bool] = True
    """On a GPU, capture the whole update as one CUDA graph."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.objective:
            check_import_name("learner.objective", self.objective)
        if not self.munchausen:
            _refuse_unused(self, "learner.munchausen_", "learner.munchausen=true")
        elif self.double:
            raise ValueError(
                "learner.munchausen=true needs learner.double=false: "
                "its target has no greedy action for double Q to pick"
            )
        return self


def check_agent(
    network: NetworkConfig,
    learner: LearnerConfig,
    worker_priorities: bool,
    clip_rewards: bool | None,
) -> None:
    """Refuses settings of different sections that make no sense together."""
    if network.head != "scalar":
        _refuse_unused(learner, "learner.loss", "network.head=scalar")
    if network.head not in ("quantile", "iqn"):
        _refuse_unused(learner, "learner.quantile_", "network.head=quantile or iqn")
    has_default_range = network.c51_min is None and not network.c51_widen
    if network.has_atoms and clip_rewards is False and has_default_range:
        raise ValueError(
            f"network.head={network.head} with env.clip_rewards=false needs network.c51_min and "
            "network.c51_max, or network.c51_widen=true, since returns beyond them are cut off"
        )
    other_scale = {
        f"network.head={network.head}": network.head != "scalar",
        "network.value_rescaling=true": network.value_rescaling,
        "learner.munchausen=true": learner.munchausen,
    }
    for setting, chosen in other_scale.items():
        if chosen and worker_priorities:
            raise ValueError(
                f"{setting} needs replay.first_priority=max: "
                "its priorities are on another scale than the workers' TD errors"
            )


def _refuse_unused(section: Section, prefix: str, needs: str) -> None:
    """Refuses a changed setting whose dotted key starts with `prefix`: it would have no effect."""
    section_name = prefix.partition(".")[0]
    for name, field in type(section).model_fields.items():
        key = f"{section_name}.{name}"
        value = getattr(section, name)
        if key.startswith(prefix) and value != field.default:
            raise ValueError(f"{key}={str(value).lower()} has no effect without {needs}")
