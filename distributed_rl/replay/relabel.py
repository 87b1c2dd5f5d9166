"""Works a stored segment's returns out again, for a fork that learns by other rules."""

import numpy as np

from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.returns import n_step_returns
from distributed_rl.replay.segments import BLANK, Segments, frames_per_segment

RETURN_SETTINGS = (
    "learner.gamma",
    "learner.n_step",
    "env.clip_rewards",
    "env.terminal_on_life_loss",
)


def relabelled(segments: Segments, config: Config, spec: Spec) -> Segments:
    """As a worker with `config` would have cut them, but for their priorities.

    With a larger n, a segment's last steps lack the frames for it, and keep shorter returns.
    """
    segments = _resized(segments, frames_per_segment(config, spec))
    facts = segments.facts
    learner = config.learner
    reward = np.sign(facts["raw_reward"]) if config.env.clips(spec.atari) else facts["raw_reward"]
    terminal = facts["terminated"] | (facts["life_lost"] & config.env.terminal_on_life_loss)
    last = facts["terminated"] | facts["truncated"]
    last[:, :-1] |= facts["first"][:, 1:]
    start = spec.stack - 1 + config.burn_in_steps + np.arange(config.segment_steps)
    total, discount, end = n_step_returns(
        reward, terminal, last, start, learner.n_step, learner.gamma
    )

    stack = segments.stacks[:, :, 0]
    oldest = np.where(stack == BLANK, start[:, None], stack).min(-1, keepdims=True)
    later_stack = end[..., None] + np.arange(1 - spec.stack, 1)
    later_stack[later_stack < oldest] = BLANK
    return segments._replace(
        stacks=np.stack([stack, later_stack.astype(stack.dtype)], axis=2),
        reward=total.astype(np.float32),
        discount=discount.astype(np.float32),
    )


def _resized(segments: Segments, frames: int) -> Segments:
    """Frames that are added count as the first of an episode, so no return reaches them."""
    stored = segments.frames.shape[1]
    if frames == stored:
        return segments
    source = np.arange(frames).clip(max=stored - 1)
    facts = {name: fact[:, source] for name, fact in segments.facts.items()}
    facts["first"][:, stored:] = True
    return segments._replace(frames=segments.frames[:, source], facts=facts)
