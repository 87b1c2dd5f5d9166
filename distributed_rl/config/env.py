"""The protocol: how a game is played and what the agent sees of it."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from distributed_rl.config.fields import Count, Fraction, Section, Whole

MIN_IMAGE_SIDE = 36  # the smallest picture that the CNN's three layers fit


class EnvConfig(Section):
    screen_size: Annotated[Count, Field(ge=MIN_IMAGE_SIDE, le=256)] = 84
    """Side of the square that Atari screens are scaled to."""
    grayscale: bool = True
    """Show Atari screens in grey, not in colour."""
    frame_stack: Count = Field(4, le=16)
    """Pictures in one observation. Vector observations are never stacked."""
    frame_skip: Count = Field(4, le=1000)
    """Atari frames in one step."""
    sticky_actions: Fraction = Field(0.25, lt=1)
    """Chance that an Atari frame repeats the previous action."""
    max_frames: Count = Field(108_000, le=10**9)
    """Frames after which an episode is cut off, unless the environment has a limit of its own."""
    noop_max: Whole = Field(0, le=1000)
    """Most no-op frames at the start of an Atari episode."""
    terminal_on_life_loss: bool = False
    """Learn as if a lost life ended the game. Scores still cover all lives."""
    full_action_space: bool = False
    """Allow all 18 joystick moves, not just the game's own."""
    clip_rewards: bool | None = None
    """Learn from the sign of the change in score. Unset: for Atari games only."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.noop_max >= self.max_frames:
            raise ValueError("env.noop_max must be below env.max_frames, or no step is ever played")
        return self

    def describe(self) -> str:
        """The Atari protocol in one line."""
        return (
            f"{self.screen_size}×{self.screen_size} {'grey' if self.grayscale else 'colour'}, "
            f"stack {self.frame_stack}, skip {self.frame_skip}, sticky {self.sticky_actions:g}, "
            f"cap {self.max_frames:,} frames, no-ops {self.noop_max}, "
            f"{'full' if self.full_action_space else 'minimal'} action set, "
            f"{'end' if self.terminal_on_life_loss else 'no end'} at a lost life"
        )
