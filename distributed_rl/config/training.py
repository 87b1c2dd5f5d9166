"""Every setting of a training run. The defaults are the `dqn` preset."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from distributed_rl.config.agent import LearnerConfig, NetworkConfig, check_agent
from distributed_rl.config.env import EnvConfig
from distributed_rl.config.evaluation import PeriodicEvalConfig
from distributed_rl.config.fields import (
    CommaList,
    Count,
    Fraction,
    Games,
    Incidental,
    Positive,
    Replicate,
    Section,
    Whole,
)
from distributed_rl.config.trackers import WandbConfig
from distributed_rl.games import is_held_out

MAX_WORKERS = 4096


class ExplorationConfig(Section):
    kind: Literal["annealed", "ladder"] = "annealed"
    """One ε that falls linearly, or a fixed ε for each environment, as in Ape-X."""
    start: Fraction = 1.0
    """Annealed ε at step 0."""
    end: Fraction = 0.01
    """Annealed ε from anneal_steps on."""
    anneal_steps: Count = 250_000
    """Steps over which ε falls."""
    ladder_base: Fraction = 0.4
    """The ladder's largest ε."""
    ladder_exponent: Positive = 7.0
    """The ladder's smallest ε is ladder_base ** (1 + ladder_exponent)."""


class WorkersConfig(Section):
    count: Incidental[Count | None] = Field(None, le=MAX_WORKERS)
    """Ray actors that play. Unset: sized to the machine or cluster, and growing with it."""
    envs: Incidental[Count | None] = Field(None, le=1024)
    """Environments in each worker. Unset: sized to the worker."""
    threads: Incidental[Count | None] = Field(None, le=256)
    """Cores for each worker. Unset: 4 beside a GPU, else 1."""
    device: Incidental[Literal["auto", "cpu", "cuda"]] = "auto"
    """Where actions are chosen. auto: for images, on a GPU if the learner has one."""
    overlap: Incidental[bool | None] = None
    """Step each Gymnasium environment on a thread of its own. Unset: if it mostly waits."""
    weights_period_updates: Count = 16
    """Fewest updates between two versions of the workers' weights."""


class ReplayConfig(Section):
    capacity: Count = 1_000_000
    """Steps kept, over all shards."""
    min_steps: Whole = 20_000
    """Steps in replay before the first update."""
    samples_per_step: Positive = Field(8.0, le=10_000)
    """The replay ratio: transitions learned from for each step played."""
    priority_exponent: Fraction = 0.5
    """Sample in proportion to |TD error| to this power. 0 is uniform replay."""
    importance_exponent: Fraction = 0.4
    """How far importance weights undo prioritized sampling."""
    first_priority: Literal["worker", "max"] = "worker"
    """A new step's priority: its TD error as the worker saw it, or the largest so far."""
    placement: Incidental[Literal["auto", "learner", "actors"]] = "auto"
    """On the learner's device, or compressed in Ray actors. auto: the learner's, if it fits."""
    shards: Incidental[Count | None] = Field(None, le=256)
    """Shard actors. Unset: sized to the cluster. With placement=learner each learner has one."""
    segment_steps: Count | None = Field(None, le=1024)
    """Steps of one environment stored together. Unset: 32, or more for long stacks and returns."""
    sequence_steps: Count = Field(32, le=512)
    """With memory: the steps that are learned from in one sequence."""
    sequence_period_steps: Count | None = None
    """With memory: steps from the start of one sequence to the next. Unset: half of a sequence."""
    burn_in_steps: Whole = Field(8, le=512)
    """With memory: steps before a sequence that only bring its stored state up to date."""

    @property
    def sequence_period(self) -> int:
        return self.sequence_period_steps or math.ceil(self.sequence_steps / 2)


class CheckpointConfig(Section):
    period_minutes: Positive = 0.75
    """Minutes between checkpoints."""
    period_steps: Count | None = None
    """Also keep the weights at every multiple of this many steps, for `drl eval --all`."""
    keep: Annotated[Count, Field(ge=2)] = 3
    """Checkpoints kept, so that a damaged one has a predecessor."""
    save_replay: bool = True
    """Save replay, compressed, as it grows, so that a resume or a new shard has it back."""


class ClusterConfig(Section):
    cpus: Count | None = None
    """Cores that this run sizes itself to. Unset: all."""
    gpus: float | None = Field(None, ge=0)
    """GPUs, or part of one, that this run sizes itself to. Unset: all."""
    autoscale_workers: Count | None = Field(None, le=MAX_WORKERS)
    """While the learner waits for steps, ask the autoscaler for more workers, up to this many."""
    start_timeout_seconds: Positive = 60.0
    """How long to wait for resources that the cluster lacks."""
    call_timeout_seconds: Positive = 120.0
    """An actor that does not answer for this long is replaced."""


class ForkPoint(Section):
    steps: Whole = 0
    """Filled in for you: the parent's step at the fork."""
    updates: Whole = 0
    """Filled in for you: the updates that it had made by then."""
    seconds: float = 0.0
    """Filled in for you: the time that it had trained for."""
    experiment: str | None = None
    """Filled in for you: a hash of the settings that define its experiment."""


class Config(Section):
    games: Replicate[Games] = Field(["pong"], min_length=1, max_length=256)
    """A comma list of Atari games and Gymnasium ids; module:Id or module:Class for your own."""
    held_out: Replicate[Games] = Field([], max_length=256)
    """Games that must never be trained on."""
    seed: Replicate[Whole] = 0
    """Seeds the network, environments, exploration and sampling."""
    deterministic: Incidental[bool] = False
    """Make one seed and one layout give the same weights, bit for bit. It is slower."""
    run_dir: Incidental[str | None] = None
    """The run folder; one that holds a run is resumed. Unset: a new folder under runs/."""
    init_from: str | None = None
    """A checkpoint, run folder or W&B artifact (entity/project/name:alias) to start from."""
    fork: str | None = None
    """A run to continue in a new folder, with its optimiser, counters, schedules and replay."""
    total_steps: Incidental[Count] = 50_000_000
    """Stop after this many steps, over all invocations. Unset, with no images: 200,000."""
    max_minutes: Incidental[Positive | None] = None
    """Stop after this many minutes of this invocation."""
    stop_at_return: Incidental[float | None] = None
    """Stop once the mean score of the last 50 episodes reaches this."""
    address: Incidental[str | None] = None
    """A Ray cluster to join, as host:port or auto. Unset: RAY_ADDRESS, or a private local Ray."""
    mirror: Incidental[str | None] = None
    """An fsspec URL, such as s3://bucket/run, to copy the run folder to and resume it from."""
    log_period_seconds: Incidental[Positive] = 5.0
    """Seconds between rows of metrics."""
    tensorboard: Incidental[bool] = False
    """Also write the metrics for TensorBoard, in the run folder's tensorboard/."""
    fitted: Incidental[Annotated[list[str], CommaList]] = Field([])
    """Filled in for you: the unset settings that were fitted to the task and to total_steps."""

    forked_at: ForkPoint = ForkPoint()
    env: EnvConfig = EnvConfig()
    network: NetworkConfig = NetworkConfig()
    learner: LearnerConfig = LearnerConfig()
    exploration: ExplorationConfig = ExplorationConfig()
    workers: WorkersConfig = WorkersConfig()
    replay: ReplayConfig = ReplayConfig()
    checkpoint: Incidental[CheckpointConfig] = CheckpointConfig()
    cluster: Incidental[ClusterConfig] = ClusterConfig()
    eval: Incidental[PeriodicEvalConfig] = PeriodicEvalConfig()
    wandb: Incidental[WandbConfig] = WandbConfig()

    @property
    def segment_steps(self) -> int:
        """By default, long enough that the frames repeated at its edges add under 19%."""
        replay = self.replay
        repeated = self.env.image_stack - 1 + self.learner.n_step
        steps = replay.segment_steps or max(32, math.ceil((repeated + self.burn_in_steps) / 0.19))
        if not self.network.has_memory:
            return steps
        periods = math.ceil(max(0, steps - replay.sequence_steps) / replay.sequence_period)
        return replay.sequence_steps + periods * replay.sequence_period  # to a sequence's end

    @property
    def steps_per_update(self) -> float:
        return self.learner.batch_size / self.replay.samples_per_step

    def step_of_update(self, update: int) -> float:
        """The step at which it falls due. Before a fork, the replay ratio may have been another."""
        start = max(self.replay.min_steps, self.forked_at.steps)
        return start + (update - self.forked_at.updates) * self.steps_per_update

    @property
    def burn_in_steps(self) -> int:
        return self.replay.burn_in_steps if self.network.has_memory else 0

    @property
    def sequence_frames(self) -> int:
        return self.replay.burn_in_steps + self.replay.sequence_steps + self.learner.n_step

    @property
    def draws_per_learner(self) -> int:
        """For one update: transitions or, with memory, sequences."""
        steps = self.replay.sequence_steps if self.network.has_memory else 1
        return self.learner.batch_size // steps // self.learner.count

    @model_validator(mode="after")
    def _check(self) -> Self:
        replay = self.replay
        learner = self.learner
        workers = self.workers
        from_workers = replay.first_priority == "worker" and replay.priority_exponent > 0
        check_agent(self.network, learner, from_workers, self.env.clip_rewards)
        if self.fork and self.init_from:
            raise ValueError("give fork or init_from, not both")
        both = [game for game in self.held_out if not is_held_out(game, self.games)]
        if both:
            raise ValueError(f"{', '.join(both)} cannot be in both games and held_out")
        for key, limit in ("replay.capacity", replay.capacity), ("total_steps", self.total_steps):
            if replay.min_steps > limit:
                raise ValueError(
                    f"replay.min_steps={replay.min_steps} is above {key}={limit}, "
                    "so learning would never start"
                )
        if learner.batch_size > replay.capacity:
            raise ValueError(
                f"learner.batch_size={learner.batch_size} is above "
                f"replay.capacity={replay.capacity}"
            )
        if learner.batch_size % learner.count:
            raise ValueError("learner.batch_size must be a multiple of learner.count")
        if self.network.has_memory:
            self._check_sequences()
        if workers.device == "cuda" and learner.device == "cpu":
            raise ValueError("workers.device=cuda needs the learner on a GPU too")
        if replay.shards and replay.shards < learner.count:
            raise ValueError("replay.shards must be at least learner.count: each has its own")
        if self.deterministic and self.cluster.autoscale_workers:
            raise ValueError(
                "a deterministic run keeps its workers: unset cluster.autoscale_workers"
            )
        if workers.count and workers.envs and workers.count * workers.envs < len(self.games):
            raise ValueError(
                f"workers.count × workers.envs = {workers.count * workers.envs} environments "
                f"cannot play {len(self.games)} games"
            )
        return self

    def _check_sequences(self) -> None:
        replay = self.replay
        learner = self.learner
        unit = replay.sequence_steps * learner.count
        if learner.batch_size % unit:
            raise ValueError(
                f"learner.batch_size={learner.batch_size} counts steps, so with memory it must be "
                f"a multiple of {unit}: replay.sequence_steps × learner.count"
            )
        if replay.sequence_period > replay.sequence_steps:
            raise ValueError(
                f"replay.sequence_period_steps={replay.sequence_period} is above "
                f"replay.sequence_steps={replay.sequence_steps}, so steps would be left out"
            )
