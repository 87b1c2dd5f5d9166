"""Checkpoints as W&B artifacts, and the references that name them."""

import contextlib
import inspect
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distributed_rl.errors import InputError
from distributed_rl.runs import checkpoint
from distributed_rl.runs.tracking import CONNECT_SECONDS, IDENTITY_FILE

if TYPE_CHECKING:
    import wandb

SCHEME = "wandb-artifact://"
_REFERENCE = re.compile(r"(\w[\w .-]*/){1,2}[\w.-]+:[\w.-]+")  # [entity/]project/name:alias


def is_reference(reference: str | Path) -> bool:
    """Whether it names an artifact, and not a folder."""
    text = os.fspath(reference)
    return text.startswith(SCHEME) or bool(_REFERENCE.fullmatch(text) and not Path(text).exists())


def pack(path: Path, run_folder: Path, run_id: str) -> "wandb.Artifact":
    """What evaluation and `init_from` read. The optimiser, three times as large, stays behind."""
    import wandb

    record = checkpoint.record_of(path)
    metadata = {"step": record.counters.steps, "trained_on": record.trained_on}
    artifact = wandb.Artifact(f"checkpoint-{run_id}", "model", metadata=metadata)
    for file in path / checkpoint.RECORD_FILE, path / "network.safetensors":
        artifact.add_file(str(file))
    artifact.add_file(str(run_folder / IDENTITY_FILE))  # lets its evaluations find the group
    return artifact


def require_login() -> None:
    """Raises where W&B itself would prompt."""
    import wandb
    from wandb.sdk.lib import wbauth

    # `wandb.login` would rewrite the user's settings file, and says no under WANDB_MODE=offline.
    host = wandb.setup().settings.base_url
    # Before 0.30 the prompt cannot be turned off, only given no time.
    can_refuse = "prompt" in inspect.signature(wbauth.authenticate_session).parameters
    silently: dict[str, Any] = {"prompt": False} if can_refuse else {"input_timeout": 1e-3}
    with contextlib.suppress(wandb.errors.UsageError, TimeoutError):
        if wbauth.authenticate_session(host=host, source="drl", **silently):
            return
    raise InputError("not logged in; `wandb login` does that")


def explain(error: Exception) -> str:
    """A W&B error in one line that is safe to log."""
    text = " ".join(str(error).split()) or type(error).__name__
    key = os.environ.get("WANDB_API_KEY")
    return (text.replace(key, "…") if key else text)[:300]


def download(reference: str) -> Path:
    name = reference.removeprefix(SCHEME)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        require_login()
        artifact = wandb.Api(timeout=CONNECT_SECONDS).artifact(name, type="model")
        return Path(artifact.download()).absolute()
    except Exception as error:
        raise InputError(
            f"{name} is no folder, and W&B did not give it as an artifact: {explain(error)}"
        ) from None
