"""The default range of atoms grows until it holds a task's returns."""

import pytest
import torch

from distributed_rl.agent.learner import Learner
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.batch import Batch
from distributed_rl.runs.run_config import config_of_run
from tests.agent.examples import CPU

SPEC = Spec((4,), stack=1, actions=2, atari=False)
STATES = torch.eye(4)[:, None]
LEGAL = torch.ones(4, 2, dtype=torch.bool)
SMALL = {"games": "CartPole-v1", "replay.first_priority": "max", "network.hidden": 32}
SMALL |= {"learner": {"lr": 1e-2, "lr_schedule": "constant", "target_period_updates": 25}}


def learned(head, reward):
    """Four states in a row, each of which pays `reward`, with no discount."""
    config = config_of_run([SMALL, {"network.head": head, "network.standardize": False}])
    learner = Learner(config, SPEC, CPU)
    state, action = torch.arange(8) // 2, torch.arange(8) % 2
    later, discount = STATES[(state + 1) % 4], (state < 3).float()
    rewards, legal = torch.full((8,), reward), LEGAL[state]
    batch = Batch(STATES[state], action, rewards, discount, later, legal, legal, torch.ones(8), 0)
    for _ in range(500):
        learner._run(lambda: learner.update(batch))
    restored = Learner(config, SPEC, CPU)
    restored.load(*learner.state())
    return restored.online.eval()


@pytest.mark.parametrize("head", ["c51", "hl_gauss"])
@pytest.mark.parametrize(("reward", "widest"), [(20.0, 100), (150.0, 1600), (-150.0, 1600)])
def test_returns_beyond_the_default_range_are_learned(head, reward, widest):
    network = learned(head, reward)
    q = network(STATES, LEGAL).mean(1)
    assert q.tolist() == pytest.approx([4 * reward, 3 * reward, 2 * reward, reward], rel=0.1)
    assert network.atoms[-1] <= widest


@pytest.mark.parametrize(
    ("settings", "widens"),
    [
        ({"games": "CartPole-v1"}, True),
        ({"games": "pong"}, False),
        ({"games": "CartPole-v1", "env.clip_rewards": True}, False),
        ({"games": "CartPole-v1", "network": {"c51_min": 0, "c51_max": 50}}, False),
        ({"games": "pong", "env.clip_rewards": False, "network.c51_widen": True}, True),
    ],
)
def test_only_a_range_that_nothing_vouches_for_widens(settings, widens):
    assert config_of_run(["rainbow", settings]).network.c51_widen == widens
