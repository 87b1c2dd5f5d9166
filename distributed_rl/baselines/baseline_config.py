"""The settings of `drl baseline`, and the variants that they multiply out to."""

import json
import re
from collections.abc import Iterable
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from distributed_rl import games
from distributed_rl.baselines.algorithms import ALGORITHMS, Algorithm
from distributed_rl.config import loading
from distributed_rl.config.fields import CommaList, Count, Fraction, Positive, Section, Whole
from distributed_rl.config.trackers import WandbConfig
from distributed_rl.errors import unknown

LESSONS = loading.PRESETS / "baselines"
MAX_EPISODE_STEPS = 1_000_000
MAX_VARIANTS = 100

StepSize = Annotated[float, Field(gt=0, le=1)]
_one_is_a_list = BeforeValidator(lambda value: [value] if isinstance(value, int | float) else value)


class Variant(NamedTuple):
    """One algorithm at one choice of the settings that take several values."""

    label: str
    name: str
    episodes: int
    alpha: float
    epsilon: float

    @property
    def algorithm(self) -> Algorithm:
        return ALGORITHMS[self.name]


class BatchConfig(Section):
    capacity: Count = 100_000
    """Latest steps that replay and least squares learn from; at least one whole episode."""
    samples_per_step: Count = Field(8, le=10_000)
    """Replayed updates for each step played."""
    ridge: Positive = 1e-3
    """Pull of least squares towards the first weights, which keeps it solvable."""


class BaselineConfig(Section):
    algorithms: Annotated[list[str], CommaList] = Field([])
    """What to run; the same as naming them first."""
    env: str = "CliffWalking-v1"
    """A Gymnasium id, module:Id or Atari game; or RandomWalk-v0, RandomWalk1000-v0, Baird-v0."""
    env_kwargs: str = "{}"
    """Arguments of the environment, as a JSON object."""
    max_episode_steps: Count | None = Field(None, le=MAX_EPISODE_STEPS)
    """The time limit. Unset: the environment's own, or else 1,000."""
    dynamics: Literal["auto", "table", "live"] = "auto"
    """table: vouch that your environment is just its P. live: always call its step()."""

    seeds: Count = Field(10, le=100_000)
    """Independent runs of each algorithm."""
    seed: Whole = 0
    """What all those runs' seeds are derived from."""
    episodes: Annotated[list[Count], CommaList, _one_is_a_list] = Field([1000])
    """Episodes in a run. A comma list tries each."""
    eval_episodes: Count = 10
    """Greedy episodes after a run, where no model gives their return exactly."""

    gamma: Fraction = 0.99
    """The discount."""
    alpha: Annotated[list[StepSize], CommaList, _one_is_a_list] = Field([0.1])
    """The step size, shared among the active features. A comma list tries each."""
    alpha_decay: Fraction = 0.0
    """p in alpha / N^p, N being a weight's updates. With alpha=1, p=1 gives the sample mean."""
    epsilon: Annotated[list[Fraction], CommaList, _one_is_a_list] = Field([0.1])
    """The probability of a random action. A comma list tries each."""
    epsilon_decay: Fraction = 0.0
    """p in epsilon / episode^p."""
    initial_value: float = Field(0.0, ge=-1e12, le=1e12)
    """The estimate of every value before learning."""
    policy: Annotated[list[str | float], CommaList] = Field(["random"])
    """What prediction evaluates: random, optimal, stick_N (Blackjack) or action probabilities."""
    behaviour: Annotated[list[str | float], CommaList] = Field([])
    """What TD prediction plays, if not the policy itself."""

    features: Literal["auto", "table", "aggregation", "tiles", "fourier", "ram", "own"] = "auto"
    """auto: the environment's own, else a table where it can be, RAM for Atari, or tiles."""
    tiles: Count = Field(8, le=100_000)
    """Tiles, or aggregated groups, along each dimension."""
    tilings: Count = Field(8, le=1024)
    """Overlapping grids of tiles."""
    fourier_order: Count = Field(3, le=1000)
    """The highest frequency along each dimension."""
    low: Annotated[list[float], CommaList, _one_is_a_list] = Field([])
    """Where the features' range starts, for each dimension. Unset: from the environment."""
    high: Annotated[list[float], CommaList, _one_is_a_list] = Field([])
    """Where it ends."""

    run_dir: str | None = None
    """Where results go. Unset: a new folder under runs/."""
    pictures: bool = True
    """Draw the curves, values and policies."""
    ray: Literal["auto", "always", "never"] = "auto"
    """auto: unless the work would be over before Ray had started."""
    address: str | None = None
    """A Ray cluster to join, as host:port or auto. Unset: RAY_ADDRESS, or a private local Ray."""

    replay: BatchConfig = BatchConfig()
    wandb: WandbConfig = WandbConfig()

    @field_validator("env")
    @classmethod
    def _canonical(cls, name: str) -> str:
        return games.canonical(name)

    @property
    def env_options(self) -> dict[str, Any]:
        try:
            return {**json.loads(self.env_kwargs)}
        except (ValueError, TypeError, RecursionError):
            example = '{"is_slippery": false}'
            raise ValueError(f"env_kwargs must be a JSON object, such as '{example}'") from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.algorithms:
            if name not in ALGORITHMS:
                raise unknown("algorithm", name, ALGORITHMS)
        if not self.algorithms:
            raise ValueError(f"name a lesson, or some algorithms: {', '.join(ALGORITHMS)}")
        for key in ("episodes", "alpha", "epsilon", "policy"):
            if not getattr(self, key):
                raise ValueError(f"{key} needs a value")
        count = len(self.algorithms) * len(self.episodes) * len(self.alpha) * len(self.epsilon)
        if count > MAX_VARIANTS:
            raise ValueError(f"{count} algorithms × settings is over the limit of {MAX_VARIANTS}")
        if "max_episode_steps" in self.env_options:
            raise ValueError("max_episode_steps is a setting of its own, not one of env_kwargs")
        if self.address and self.ray == "never":
            raise ValueError("address names a Ray cluster, but ray=never")
        return self

    def variants(self) -> list[Variant]:
        """Each algorithm at every mix of the listed values that make a difference to it."""
        found: dict[str, Variant] = {}
        lists: dict[str, Any] = {
            "episodes": self.episodes,
            "alpha": self.alpha,
            "epsilon": self.epsilon,
        }
        for name, *values in product(self.algorithms, self.episodes, self.alpha, self.epsilon):
            algorithm = ALGORITHMS[name]
            matters = {
                "episodes": algorithm.method != "plan",
                "alpha": algorithm.method not in ("plan", "least_squares"),
                "epsilon": algorithm.samples and algorithm.control,
            }
            chosen: dict[str, Any] = dict(zip(lists, values, strict=True))
            varied = [key for key in lists if matters[key] and len(lists[key]) > 1]
            label = " ".join([name, *(f"{key}={chosen[key]}" for key in varied)])
            found.setdefault(label, Variant(label, name, **chosen))
        return list(found.values())


def load_baseline_config(sources: Iterable[loading.Source]) -> BaselineConfig:
    """Stacks lessons, files and dictionaries. Algorithms named among them replace a lesson's."""
    named = []
    others = []
    for source in sources:
        if isinstance(source, str) and source not in lessons() and re.fullmatch(r"[\w,-]+", source):
            named += source.split(",")
        else:
            others.append(source)
    for name in named:
        if name not in ALGORITHMS:
            raise unknown("algorithm or lesson", name, [*ALGORITHMS, *lessons()])
    return loading.load(BaselineConfig, [*others, {"algorithms": named} if named else {}], LESSONS)


def lessons() -> list[str]:
    return sorted(file.stem for file in LESSONS.glob("*.yaml"))
