"""Settings, inputs and users' networks that the tests of the agent's variants share."""

import os
import signal

import pytest
import torch
from torch import nn

from distributed_rl import Loss, Objective
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.batch import Batch
from distributed_rl.replay.feeder import Feeder

CPU = torch.device("cpu")
PICTURES = Spec((1, 44, 38), stack=4, actions=5, atari=True)
VECTORS = Spec((3,), stack=1, actions=5, atari=False)
MUNCHAUSEN = {"munchausen": True, "double": False}
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])


def configure(*presets, learner=(), **network):
    changes = {"network": network, "learner": dict(learner), "replay.first_priority": "max"}
    return load(Config, [*presets, changes])


def observations(spec, count):
    shape = (count, spec.stack, *spec.frame_shape)
    return torch.randint(256, shape, dtype=torch.uint8) if spec.pixels else torch.randn(shape)


def random_batch(spec, count):
    """The last action is never legal."""
    legal = (torch.arange(spec.actions) < spec.actions - 1).repeat(count, 1)
    return Batch(
        observation=observations(spec, count),
        action=torch.randint(spec.actions - 1, (count,)),
        reward=torch.randn(count),
        discount=torch.full((count,), 0.9),
        next_observation=observations(spec, count),
        legal=legal,
        next_legal=legal.clone(),
        probability=torch.rand(count) + 0.1,
        key=torch.arange(count),
    )


def fed(parts):
    """What shards have drawn, as one batch of tensors."""
    [batch], _ = Feeder(sum(len(part.key) for part in parts), CPU).deal(parts)
    return batch


class SmallConvolution(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Conv2d(shape[0], 16, kernel_size=8, stride=4), nn.ReLU())


class Stateful(nn.Sequential):
    """Has state, randomness and a layer whose size is found by its first call."""

    def __init__(self, shape):
        super().__init__(nn.Flatten(), nn.LazyLinear(12), nn.BatchNorm1d(12), nn.Dropout(0.2))


class Unchanged(nn.Identity):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape


class WrongSize(nn.Linear):
    def __init__(self, shape):
        super().__init__(99, 4)


class TwoResults(Unchanged):
    def forward(self, inputs):
        return inputs, inputs


class LosesTheBatch(Unchanged):
    def forward(self, inputs):
        return inputs.flatten()


class FailsToLearn(nn.Linear):
    def __init__(self, shape):
        super().__init__(shape[0], 8)

    def forward(self, inputs):
        if inputs.shape[0] > 2 and self.weight.requires_grad:
            self.fail()
        return super().forward(inputs)

    def fail(self):
        raise RuntimeError("NCCL error: unhandled system error")


class Aborts(FailsToLearn):
    """As a learner does that runs out of memory."""

    def fail(self):
        os.kill(os.getpid(), signal.SIGKILL)


class PredictsReward(Objective):
    """Adds a term that has parameters, a buffer and a metric."""

    def __init__(self, config, network):
        super().__init__(config, network)
        self.predictor = nn.Linear(network.hidden.out_features, 1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch, online, target):
        self.calls += 1
        td = super().forward(batch, online, target)
        error = (self.predictor(td.prediction.hidden).mean((1, 2)) - batch.reward) ** 2
        return td.plus(error, reward_error=error)


class AbsoluteError(Objective):
    def forward(self, batch, online, target):
        q = online(batch.observation, batch.legal).gather(1, batch.action[:, None])[:, 0]
        return Loss((batch.reward - q).abs(), batch.reward - q)


class AveragesEarly(Objective):
    def forward(self, batch, online, target):
        td = super().forward(batch, online, target)
        return Loss(td.loss.mean(), td.error)


class HasNoGradient(Objective):
    def forward(self, batch, online, target):
        return Loss(batch.reward, batch.reward)


class ByName(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.shapes = shapes

    def forward(self, parts):
        assert {name: part.shape[1:] for name, part in parts.items()} == self.shapes
        return torch.cat([part.flatten(1)[:, :4] for part in parts.values()], 1)
