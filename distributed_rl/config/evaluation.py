"""Settings of `drl eval`, `drl transfer`, `drl watch`, `drl export`, and periodic evaluation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from distributed_rl import games
from distributed_rl.config.env import EnvConfig, Kwargs, Wrappers
from distributed_rl.config.fields import Count, Fraction, GameNames, Positive, Section, Whole
from distributed_rl.config.loading import build, flatten

EPSILON = 0.001  # Dopamine's, which the published sticky-action scores use
BATCH_SIZE = 32
MAX_EPISODES = 100_000
MAX_GIF_SECONDS = 120


class ProtocolChanges(Section):
    """What may differ from training. Unset: as the checkpoint was trained."""

    sticky_actions: Fraction | None = Field(None, lt=1)
    """Probability that an Atari frame repeats the previous action. Unset: as in training."""
    noop_max: Whole | None = Field(None, le=1000)
    """Most no-op frames at the start of an Atari episode. Unset: as in training."""
    max_frames: Count | None = Field(None, le=10**9)
    """Frames after which an episode is cut off. Unset: as in training."""
    full_action_space: bool | None = None
    """Allow all 18 joystick actions. Unset: as in training."""
    kwargs: Kwargs = Field({})
    """Changes to the arguments of gymnasium.make, as --env.kwargs.NAME=value: a held-out game."""
    wrappers: Wrappers | None = None
    """Wrappers in place of those of training: a held-out game. [] for none."""

    def applied_to(self, trained: EnvConfig) -> EnvConfig:
        """Scores are raw and cover all lives, however the agent was trained."""
        scoring = {"terminal_on_life_loss": False, "clip_rewards": False}
        # Under their whole names, so that each argument stacks as it does in training.
        sources = [trained.model_dump(), self.model_dump(), scoring]
        values: dict[str, Any] = {}
        for source in sources:
            values |= flatten({k: v for k, v in source.items() if v is not None}, "env.")
        return build(EnvConfig, {key.removeprefix("env."): v for key, v in values.items()})


class WandbChanges(Section):
    mode: Literal["online", "offline", "disabled"] | None = None
    """online, offline or disabled. Unset: as in training."""


class PlayConfig(Section):
    epsilon: Fraction = EPSILON
    """Probability of a random action."""
    seed: Whole = 0
    """Decides each episode's seed."""
    env: ProtocolChanges = ProtocolChanges()
    wandb: WandbChanges = WandbChanges()


class EvalConfig(PlayConfig):
    games: GameNames = Field(["seen"], min_length=1)
    """A comma list of games, modes (freeway:mode=1), seen, held_out, atari5, atari57 or all."""
    episodes: Count = Field(30, le=MAX_EPISODES)
    """Episodes of each game, for each checkpoint."""
    all_checkpoints: bool = False
    """Evaluate every checkpoint of each run, not just its latest."""
    random: bool = True
    """Also score a random policy, on the same episodes."""
    batch_size: Count = Field(BATCH_SIZE, le=1024)
    """Most episodes that one task plays at once. It changes no result."""
    device: Literal["auto", "cpu"] = "auto"
    """auto: networks for images run on a GPU if there is one. It changes no result."""
    address: str | None = None
    """A Ray cluster to join, as host:port or auto. Unset: RAY_ADDRESS, or a private local Ray."""


class TransferConfig(PlayConfig):
    games: GameNames = Field(["held_out"], min_length=1)
    """Games or modes that the checkpoint has never seen, as for `drl eval`."""
    total_steps: Count | None = None
    """The budget of each run, fine-tuned or from scratch. Unset: a preset's, or 100,000."""
    seeds: Count = Field(1, le=100)
    """Runs of each kind, on each game."""
    episodes: Count = Field(30, le=1000)
    """Episodes in each evaluation."""
    run_dir: str | None = None
    """The folder for all the runs; those in it are resumed. Unset: under the run's transfer/."""
    address: str | None = None
    """A Ray cluster to join, as host:port or auto. Unset: RAY_ADDRESS, or a private local Ray."""


class WatchConfig(PlayConfig):
    game: Annotated[str | None, BeforeValidator(games.name_of)] = None
    """The game to play. Unset: the first that the checkpoint was trained on."""
    video: str | None = None
    """The .mp4 or .gif file to write. Unset: an MP4 in the run's videos/ folder."""
    max_seconds: Positive = Field(120.0, le=3600)
    """The video ends here if the episode has not."""


class ExportConfig(Section):
    onnx: str | None = None
    """The .onnx file to write. It is required."""
    game: Annotated[str | None, BeforeValidator(games.name_of)] = None
    """The game whose actions the model has. Unset: the only one that the run trained on."""


class PeriodicEvalConfig(Section):
    period_steps: Count | None = 1_000_000
    """Evaluate at every multiple of this many steps, and at the end. Unset: never."""
    episodes: Count = Field(10, le=1000)
    """Episodes of each game."""
    epsilon: Fraction = EPSILON
    """Probability of a random action."""
    held_out: bool = True
    """Also score the held-out games. They never choose the best checkpoint."""
    tasks: Count = Field(1, le=256)
    """Low-priority processes that play, beside training."""
    wait_seconds: float | None = Field(None, ge=0)
    """How long the end of a run waits for its evaluations. Unset: until they are done."""
