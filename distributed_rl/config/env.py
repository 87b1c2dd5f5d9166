"""The protocol: how a game is played and what the agent sees of it."""

import json
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from distributed_rl.config.fields import Count, Fraction, Section, Whole, check_import_name

MIN_IMAGE_SIDE = 36  # the smallest image that the CNN's three layers fit
USUAL_STACK = 4


def _as_stored(arguments: Any) -> Any:
    """What a checkpoint will give back, so that a resume finds no change."""
    try:
        stored = json.loads(json.dumps(arguments, allow_nan=False))
        _check_names(arguments)
        return stored
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"env.kwargs and env.wrappers are stored as JSON ({error}): "
            "give other objects to the environment in a factory"
        ) from None


def _check_names(value: Any) -> None:
    """JSON would turn a number that is a dictionary's key into text."""
    if isinstance(value, dict):
        if not all(isinstance(name, str) for name in value):
            raise TypeError("the keys of a dictionary must be text")
        value = list(value.values())
    for each in value if isinstance(value, list | tuple) else ():
        _check_names(each)


def _wrappers(given: Any) -> list[Any]:
    if isinstance(given, str):
        given = [name.strip() for name in given.split(",") if name.strip()]
    if not isinstance(given, list | tuple):
        given = [] if given is None else [given]
    return list(map(_wrapper, given))


def _wrapper(given: Any) -> Any:
    """`module:Class`, or `{module:Class: arguments}`. From Python, a class stands for its name."""
    entries = list(given.items()) if isinstance(given, dict) else [(given, None)]
    if len(entries) != 1 or not isinstance(entries[0][1], dict | None):
        raise ValueError(
            f"env.wrappers={given!s:.80} is not module:Class or {{module:Class: {{name: value}}}}"
        )
    [(name, arguments)] = entries
    name = f"{name.__module__}:{name.__qualname__}" if hasattr(name, "__qualname__") else str(name)
    check_import_name("env.wrappers", name)
    return {name: _as_stored(arguments)} if arguments else name


Kwargs = Annotated[dict[str, Any], AfterValidator(_as_stored)]
Wrappers = Annotated[list[Any], BeforeValidator(_wrappers)]


class EnvConfig(Section):
    screen_size: Annotated[Count, Field(ge=MIN_IMAGE_SIDE, le=256)] = 84
    """Side of the square that Atari screens are scaled to."""
    grayscale: bool = True
    """Show Atari screens in grey, not in colour."""
    frame_stack: Count | None = Field(None, le=16)
    """Frames in one observation. Unset: 4 for Atari and for a plain uint8 image, else 1."""
    frame_skip: Count = Field(4, le=1000)
    """Atari frames in one step."""
    sticky_actions: Fraction = Field(0.25, lt=1)
    """Probability that an Atari frame repeats the previous action."""
    max_frames: Count = Field(108_000, le=10**9)
    """Frames after which an episode is cut off, unless the environment has a limit of its own."""
    noop_max: Whole = Field(0, le=1000)
    """Most no-op frames at the start of an Atari episode."""
    terminal_on_life_loss: bool = False
    """Learn as if a lost life ended the game. Scores still cover all lives."""
    full_action_space: bool = False
    """Allow all 18 joystick actions, not just the game's own."""
    clip_rewards: bool | None = None
    """Learn from the sign of the change in score. Unset: for Atari games only."""
    kwargs: Kwargs = Field({})
    """Arguments of gymnasium.make, each given as --env.kwargs.NAME=value."""
    wrappers: Wrappers = Field([])
    """Gymnasium wrappers, innermost first: module:Class, or {module:Class: {name: value}}."""

    @property
    def image_stack(self) -> int:
        return self.frame_stack or USUAL_STACK

    @property
    def arguments(self) -> dict[str, Any]:
        """What decides which task a Gymnasium id stands for."""
        return self.model_dump(include={"kwargs", "wrappers"})

    def clips(self, is_atari: bool) -> bool:
        return is_atari if self.clip_rewards is None else self.clip_rewards

    def atari_protocol(self) -> dict[str, Any]:
        return self.model_dump(exclude=set(self.arguments)) | {"frame_stack": self.image_stack}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.noop_max >= self.max_frames:
            raise ValueError("env.noop_max must be below env.max_frames, or no step is ever played")
        return self

    def describe(self) -> str:
        """The Atari protocol in one line."""
        return (
            f"{self.screen_size}×{self.screen_size} {'grey' if self.grayscale else 'colour'}, "
            f"stack {self.image_stack}, skip {self.frame_skip}, sticky {self.sticky_actions:g}, "
            f"cap {self.max_frames:,} frames, no-ops {self.noop_max}, "
            f"{'full' if self.full_action_space else 'minimal'} action set, "
            f"{'end' if self.terminal_on_life_loss else 'no end'} at a lost life"
        )
