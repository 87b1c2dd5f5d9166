"""What each head learns of a stochastic task, and which combinations are refused."""

import math

import pytest
import torch

from distributed_rl.agent.learner import Learner
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError
from distributed_rl.replay.batch import Batch
from tests.agent.examples import CPU, MUNCHAUSEN, configure

# The first state pays 1 and leads to the second, at discount 0.5. There, action 0 pays evenly
# between 0 and 8, and action 1 pays 2; either ends the game. Action 2 is illegal.
pytestmark = pytest.mark.slow

SPEC = Spec((2,), stack=1, actions=3, atari=False)
STATES = torch.eye(2)[:, None]
LEGAL = torch.tensor([[True, True, False]])
MEANS = [3, 3, 4, 2]
SPREADS = [4 / 12**0.5, 4 / 12**0.5, 8 / 12**0.5, 0]
C51 = {"head": "c51", "c51_min": 0, "c51_max": 10, "c51_atoms": 41}
EXACT = {"quantile_kappa": 0}


def transitions(count=128):
    state, action = torch.arange(count) % 2, torch.arange(count) // 2 % 2
    # One draw from each equal part of the range, which leaves little sampling noise.
    gamble = 8 * (torch.arange(count) // 4 + torch.rand(count)) / (count // 4)
    reward = torch.where(state == 0, 1, torch.where(action == 0, gamble, 2))
    later, legal = STATES[torch.ones_like(state)], LEGAL.expand(count, 3)
    discount, probability = 0.5 * (state == 0), torch.ones(count)
    return Batch(STATES[state], action, reward, discount, later, legal, legal, probability, 0)


def learn(network, settings):
    """The means and standard deviations learned, for each state and legal action."""
    torch.manual_seed(0)
    state = ()
    for lr, updates in (1e-2, 200), (1e-3, 100):
        config = configure(hidden=32, learner=settings | {"lr": lr}, **network)
        learner = Learner(config, SPEC, CPU)
        for update in range(updates):
            if update % 20 == 0:  # also copies the weights to the target
                learner.load(learner.weights() if update or not state else state)
            learner.update(transitions())
        state = learner.weights()

    online = learner.online.eval().requires_grad_(False)
    outputs = online.predict(STATES, LEGAL).outputs[..., :2]
    means = online(STATES, LEGAL)[:, :2]
    if config.network.head == "c51":
        chances, returns = outputs.softmax(1), online.to_returns(online.atoms)[:, None]
    else:
        chances, returns = 1 / outputs.shape[1], online.to_returns(outputs)
    spreads = (chances * (returns - means[:, None]) ** 2).sum(1).sqrt()
    return means.flatten().tolist(), spreads.flatten().tolist()


@pytest.mark.parametrize("network", [{}, {"noisy": True, "two_streams": True}])
def test_a_scalar_head_learns_the_mean(network):
    assert learn(network, {})[0] == pytest.approx(MEANS, abs=0.15)


@pytest.mark.parametrize(
    ("network", "settings"),
    [
        (C51, {}),
        (C51 | {"c51_max": 2.5, "value_rescaling": True}, {}),
        ({"head": "quantile", "quantiles": 16}, EXACT),
        ({"head": "quantile", "quantiles": 16, "value_rescaling": True}, EXACT),
        ({"head": "iqn", "iqn_cosines": 16}, EXACT),
    ],
)
def test_a_distributional_head_learns_the_mean_and_the_spread(network, settings):
    means, spreads = learn(network, settings)
    assert means == pytest.approx(MEANS, abs=0.15)
    assert spreads == pytest.approx(SPREADS, abs=0.2)


@pytest.mark.parametrize("head", ["scalar", "iqn"])
@pytest.mark.parametrize("policy", ["online", "target"])
def test_munchausen_learns_its_known_fixed_point(head, policy):
    alpha, tau = 0.5, 0.5
    settings = {"munchausen_alpha": alpha, "munchausen_tau": tau, "munchausen_policy": policy}
    # In the second state the worse action's log-policy is clipped to −1, and the better one's is
    # −0.003. In the first state both actions are as good, so each has τ ln π = −τ ln 2.
    second = [4, 2 - alpha]
    soft_value = tau * math.log(sum(math.exp(q / tau) for q in second))
    first = 1 - alpha * tau * math.log(2) + 0.5 * soft_value
    means, _ = learn({"head": head}, MUNCHAUSEN | settings)
    assert means == pytest.approx([first, first, *second], abs=0.15)


@pytest.mark.parametrize(
    ("preset", "flags", "message"),
    [
        ("dqn", "network.trunk=resnet", "'resnet' is not cnn, impala or module:Class"),
        ("dqn", "network.trunk=__main__:Net", "cannot import __main__"),
        ("dqn", "network.impala_width=4", "impala_width=4 .* without network.trunk=impala"),
        ("dqn", "network.impala_layer_norm=true", "impala_layer_norm=true .*trunk=impala"),
        ("dqn", "network.noisy_sigma=0.1", "noisy_sigma=0.1 .* without network.noisy=true"),
        ("dqn", "learner.munchausen_tau=1", "munchausen_tau=1.0 .*learner.munchausen=true"),
        ("strong", "network.c51_atoms=11", "c51_atoms=11 .* without network.head=c51"),
        ("strong", "network.dueling=false", "two_streams=true .* without network.dueling=true"),
        ("strong", "learner.double=true", "munchausen=true needs learner.double=false"),
        ("strong", "learner.loss=huber", "loss=huber .* without network.head=scalar"),
        ("strong", "replay.first_priority=worker", "head=iqn needs replay.first_priority=max"),
        ("rainbow", "network.quantiles=8", "quantiles=8 .* without network.head=quantile or iqn"),
        ("rainbow", "network.iqn_cosines=8", "iqn_cosines=8 .* without network.head=iqn"),
        ("rainbow", "learner.quantile_kappa=0", "quantile_kappa=0.0 .*head=quantile or iqn"),
        ("rainbow", "network.c51_atoms=1", "network.c51_atoms='1': input should be greater"),
        ("rainbow", "network.c51_max=5", "both of network.c51_min and network.c51_max"),
        ("rainbow", "network.c51_min=5 network.c51_max=5", "c51_max=5 must be well above"),
        ("rainbow", "env.clip_rewards=false", "needs network.c51_min and network.c51_max"),
        ("dqn", "network.value_rescaling=true", "rescaling=true needs replay.first_priority=max"),
        ("dqn", "learner.munchausen=1 learner.double=0", "munchausen=true needs replay.first_p"),
    ],
)
def test_a_senseless_combination_is_refused_by_name(preset, flags, message):
    with pytest.raises(InputError, match=message):
        load(Config, [preset, dict(flag.split("=") for flag in flags.split())])


@pytest.mark.parametrize(
    ("preset", "key", "value"),
    [
        ("strong", "network.trunk", "cnn"),
        ("strong", "network.head", "c51"),
        ("strong", "network.noisy", False),
        ("strong", "learner.munchausen", False),
        ("rainbow", "network.trunk", "impala"),
        ("classic", "network.head", "iqn"),  # uniform replay has no priorities to disagree
    ],
)
def test_one_flag_swaps_one_part_of_a_preset(preset, key, value):
    section, name = key.split(".")
    assert getattr(getattr(load(Config, [preset, {key: value}]), section), name) == value
