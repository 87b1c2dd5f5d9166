"""Weights & Biases."""

from typing import Literal

from pydantic import Field, field_validator

from distributed_rl.config.fields import Positive, Section


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """auto: as WANDB_MODE says; without it, online when logged in, else offline in run_dir."""
    project: str = Field("distributed-rl", min_length=1, max_length=128)
    """The W&B project."""
    entity: str | None = None
    """The W&B user or team. Unset: WANDB_ENTITY, or your default."""
    group: str | None = Field(None, max_length=128)
    """The W&B group. Unset: one for this run and its evaluations."""
    finish_timeout_seconds: Positive = Field(30.0, le=86_400)
    """Longest wait for uploads at the end. What is left stays in the run folder, to sync."""

    @field_validator("project")
    @classmethod
    def _check(cls, project: str) -> str:
        if set(project) & set("/\\#?%:"):
            raise ValueError(f"wandb.project={project!r} cannot hold any of / \\ # ? % :")
        return project
