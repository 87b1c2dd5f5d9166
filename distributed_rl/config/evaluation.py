"""Evaluation."""

from distributed_rl.config.fields import Count, Section


class PeriodicEvalConfig(Section):
    period_steps: Count | None = 1_000_000
    """Steps between evaluations during training. Unset: never."""
