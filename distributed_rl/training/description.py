"""What start-up says of a Gymnasium environment, and of the learning rate."""

from distributed_rl.agent.optimizer import scheduled_lr
from distributed_rl.config.training import Config
from distributed_rl.envs.gym import GymGame
from distributed_rl.envs.observations import Kind
from distributed_rl.envs.probe import StepCost
from distributed_rl.envs.spec import Spec


def of_input(config: Config, spec: Spec, game: GymGame) -> str:
    """What the network sees, which encoder each part gets, and what is left out."""
    trunk = config.network.trunk
    encoders: dict[Kind, str] = {
        "image": "the CNN" if trunk == "cnn" else "IMPALA",
        "grid": "3×3 convolutions",
        "vector": "an MLP",
    }
    if config.network.own_trunk:
        encoders = dict.fromkeys(encoders, trunk)
    parts = []
    for reader in game.encoder.readers:
        part = reader.part
        note = reader.note
        if part.kind == "vector" and len(part.shape) > 1 and not config.network.own_trunk:
            note = f"{note}, flattened".removeprefix(", ")
        parts.append(f"{part}{f' ({note})' if note else ''} → {encoders[part.kind]}")
    stack = f"The last {spec.stack} are stacked" if spec.stack > 1 else "Nothing is stacked"
    sentences = [f"The network sees {'; '.join(parts)}", stack]
    left_out = game.encoder.left_out
    if left_out:
        sentences.append(f"Left out: {', '.join(f'{k} ({v})' for k, v in left_out.items())}")
    mask = f"masked by {game.mask_source}" if game.mask_source else "with no mask so far"
    return ". ".join([*sentences, f"It has {game.actions}, {mask}."])


def of_spent_schedule(config: Config) -> str | None:
    """For a run that is to go on past the length that it was begun with."""
    learner = config.learner
    if learner.lr_schedule == "constant" or config.total_steps <= learner.lr_schedule_steps:
        return None
    return (
        f"The learning rate's schedule ends at step {learner.lr_schedule_steps:,}, and from there "
        f"it is {scheduled_lr(learner, config.total_steps):.2g} in place of {learner.lr:.2g}. "
        f"To stretch it, fork with --learner.lr_schedule_steps={config.total_steps}."
    )


def of_cost(cost: StepCost, overlap: bool) -> str:
    waiting = ", most of it waiting" if cost.waits else ""
    how = "side by side, on threads" if overlap else "in turn"
    return f"A step takes {1000 * cost.seconds:.3g} ms{waiting}. Environments step {how}."
