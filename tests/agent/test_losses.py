"""Each loss against a value worked out on paper. Action 2 is illegal, and always looks best."""

import math

import pytest
import torch

from distributed_rl.agent.network import Prediction, QNetwork
from distributed_rl.agent.objective import Objective
from distributed_rl.agent.rescaling import squash, unsquash
from distributed_rl.envs.spec import Spec
from distributed_rl.replay.batch import Batch
from tests.agent.examples import MUNCHAUSEN, configure

SPEC = Spec((1,), stack=1, actions=3, atari=False)
NOW, NEXT = 0, 1
LEGAL = (True, True, False)
MAX = {"double": False}
C51 = {"head": "c51", "c51_atoms": 3, "c51_min": 0, "c51_max": 2}
QUANTILE = {"head": "quantile", "quantiles": 2}
LN2, LN3 = math.log(2), math.log(3)


class Table(QNetwork):
    """Looks its outputs up: for each state and action, a number or a list of them."""

    def __init__(self, config, now, later, drawn=None):
        super().__init__(config, SPEC)
        self.table = torch.tensor([now, later]).float().view(2, 3, -1).mT.requires_grad_()
        self.drawn = drawn

    def predict(self, observation, legal):
        fractions = self._fractions(observation) if self.drawn is None else torch.tensor(self.drawn)
        return Prediction(self.table[observation], fractions, None)


def step(config, online, target, reward=1.0, discount=0.5, action=0, next_legal=LEGAL):
    """The loss, error and Q of one transition from NOW to NEXT."""
    fields = NOW, action, reward, discount, NEXT, LEGAL, next_legal, 1.0, 0
    batch = Batch(*(torch.tensor([field]) for field in fields))
    terms = Objective(config, online)(batch, online, target)[:3]
    assert [term.shape for term in terms] == [(1,)] * 3
    terms[0].backward()
    assert target.table.grad is None and not online.table.grad[NEXT].any()
    assert online.table.grad[NOW].any(0).tolist() == [other == action for other in range(3)]
    return [term.item() for term in terms]


def close(values):
    return pytest.approx(values, rel=1e-5, abs=1e-6)


def logits(*chances):
    return [[math.log(chance + 1e-30) for chance in row] for row in chances]


def h(x):
    return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 0.001 * x


@pytest.mark.parametrize(
    ("learner", "discount", "expected"),
    [
        (MAX, 0.5, [9, 3, 1]),  # 1 + 0.5 × 6 − 1
        ({"double": True}, 0.5, [4, 2, 1]),  # the online network picks action 0: 1 + 0.5 × 4 − 1
        (MAX | {"loss": "huber"}, 0.5, [2.5, 3, 1]),
        (MAX | {"loss": "huber"}, 0.1, [0.18, 0.6, 1]),
    ],
)
def test_scalar_losses(learner, discount, expected):
    config = configure(learner=learner)
    online, target = Table(config, [1, 0, 99], [5, 2, 99]), Table(config, [0, 0, 0], [4, 6, 99])
    assert step(config, online, target, discount=discount) == close(expected)


@pytest.mark.parametrize("learner", [MAX, {"double": True}, MUNCHAUSEN | {"munchausen_alpha": 0}])
def test_nothing_is_bootstrapped_after_a_true_end(learner):
    config = configure(learner=learner)
    online, target = Table(config, [1, 3, 99], [5, 2, 99]), Table(config, [0, 0, 0], [4, 6, 99])
    assert step(config, online, target, discount=0.0, action=1) == close([4, -2, 3])


@pytest.mark.parametrize(
    ("policy", "now", "log_policy"),
    [
        ("online", [0, LN3 / 2, 99], -LN2),  # π = (1/4, 3/4)
        ("target", [0, LN3 / 2, 99], -LN2 / 2),  # π = (1/2, 1/2)
        ("online", [0, 50, 99], -1),  # −50, clipped
    ],
)
def test_munchausen_adds_the_log_policy_and_bootstraps_from_the_soft_value(policy, now, log_policy):
    config = configure(learner=MUNCHAUSEN | {"munchausen_tau": 0.5, "munchausen_policy": policy})
    online, target = Table(config, now, [0, 0, 0]), Table(config, [7, 7, 99], [2, 2 + LN3 / 2, 99])
    soft_value = 2 + LN2  # τ ln Σ exp(Q / τ) = 0.5 ln(e⁴ + 3 e⁴)
    goal = 1 + 0.9 * log_policy + 0.5 * soft_value
    assert step(config, online, target) == close([goal**2, goal, 0])


@pytest.mark.parametrize(
    ("learner", "error"),
    [(MAX, 1 + 0.5 * 6), ({"double": True}, 1 + 0.5 * 2), (MUNCHAUSEN, 1 - 0.9 * 0.03 * LN2 + 3)],
)
def test_the_target_takes_the_next_state_s_own_legal_actions(learner, error):
    config = configure(learner=learner)
    online, target = Table(config, [0, 0, 99], [99, 5, 1]), Table(config, [0, 0, 0], [99, 2, 6])
    assert step(config, online, target, next_legal=(False, True, True))[1] == close(error)


def test_munchausen_is_finite_where_the_softmax_underflows():
    config = configure(learner=MUNCHAUSEN)
    online, target = Table(config, [0, 1e4, 0], [0, 0, 0]), Table(config, [0, 0, 0], [-1e4, 8, 0])
    assert step(config, online, target)[1] == close(1 - 0.9 + 0.5 * 8)


def test_rescaling_bootstraps_from_true_values_and_compares_squashed_ones():
    config = configure(learner=MAX, value_rescaling=True)
    online = Table(config, [h(3), 0, 99], [0, 0, 0])
    target = Table(config, [0, 0, 0], [h(-8), h(120), 99])
    error = 9.099 - 1.003  # h(39 + 0.5 × 120) − h(3)
    assert step(config, online, target, reward=39.0) == close([error**2, error, 3])


def test_rescaling_is_inverted_to_float32_precision_at_every_size():
    sizes = torch.logspace(-6, 8, 200)
    values = torch.cat([-sizes, torch.zeros(1), sizes])
    assert squash(values).tolist() == pytest.approx([h(x) for x in values.tolist()], rel=1e-6)
    torch.testing.assert_close(unsquash(squash(values)), values, rtol=2e-6, atol=0)


def divergence(goal, prediction):
    return sum(p * math.log(p / q) for p, q in zip(goal, prediction, strict=True) if p)


@pytest.mark.parametrize(
    ("learner", "reward", "discount", "goal"),
    [
        # Action 1 has chances (0.2, 0.2, 0.6). Its atoms move to 0.25, 0.75 and 1.25.
        (MAX, 0.25, 0.5, [0.2 * 0.75 + 0.2 * 0.25, 0.2 * 0.25 + 0.8 * 0.75, 0.6 * 0.25]),
        ({"double": True}, 0.25, 0.5, [0.5 * 0.75 + 0.5 * 0.25, 0.5, 0]),
        (MAX, 0.0, 1.0, [0.2, 0.2, 0.6]),  # each lands exactly on an atom
        (MAX, 1.0, 1.0, [0, 0.2, 0.8]),  # one lands beyond the last
        (MAX, -5.0, 1.0, [1, 0, 0]),
        (MAX, 1.5, 0.0, [0, 0.5, 0.5]),
    ],
)
def test_c51_is_the_divergence_from_the_projected_target(learner, reward, discount, goal):
    config, prediction, top = configure(learner=learner, **C51), [0.5, 0.25, 0.25], [0, 0, 1]
    online = Table(config, logits(prediction, top, top), logits([0, 1, 0], [1, 0, 0], top))
    target = Table(config, logits(top, top, top), logits([0.5, 0.5, 0], [0.2, 0.2, 0.6], top))
    loss = divergence(goal, prediction)
    assert step(config, online, target, reward, discount) == close([loss, loss, 0.75])


def test_c51_with_munchausen_mixes_the_next_actions_distributions():
    config = configure(learner=MUNCHAUSEN | {"munchausen_tau": 0.5}, **C51)
    prediction, top = [0.5, 0.25, 0.25], [0, 0, 1]
    online = Table(config, logits(prediction, prediction, top), logits(top, top, top))
    target = Table(config, logits(top, top, top), logits([0.5, 0, 0.5], [0, 1, 0], top))
    # Both policies are (1/2, 1/2), so every atom moves up by (1 − α) τ ln 2.
    shift = 0.1 * 0.5 * LN2
    goal = [0.25 * (1 - shift), 0.25 * shift + 0.5 * (1 - shift), 0.5 * shift + 0.25]
    loss = divergence(goal, prediction)
    assert step(config, online, target, 0.0, 1.0) == close([loss, loss, 0.75])


def test_c51_with_rescaling_spaces_its_atoms_evenly_in_squashed_values():
    config = configure(learner=MAX, value_rescaling=True, **C51 | {"c51_atoms": 2, "c51_max": h(8)})
    online = Table(config, logits(*[[0.75, 0.25]] * 3), logits(*[[1, 0]] * 3))
    target = Table(config, logits(*[[1, 0]] * 3), logits([1, 0], [0, 1], [0, 1]))
    upper = 1.003 / 2.008  # h(−1 + 0.5 × 8) / h(8)
    loss = divergence([1 - upper, upper], [0.75, 0.25])
    assert step(config, online, target, reward=-1.0) == close([loss, loss, 2])


@pytest.mark.parametrize(
    ("network", "learner", "drawn", "loss", "error"),
    [
        # The quantiles are (1, 3) and the goals (0.5, 5), so δ is (−0.5, 4) and (−2.5, 2).
        (QUANTILE, MAX, None, (0.75 * 0.125 + 0.25 * 3.5 + 0.25 * 2 + 0.75 * 1.5) / 2, 2.25),
        (QUANTILE, MAX | {"quantile_kappa": 0}, None, (0.375 + 1 + 0.625 + 1.5) / 2, 2.25),
        ({"head": "iqn"}, MAX, [[0.1, 0.6]], (0.9 * 0.125 + 0.35 + 0.4 * 2 + 0.6 * 1.5) / 2, 2.25),
        # Action 0 gives the goals (1, 2), so δ is (0, 1) and (−2, −1).
        (QUANTILE, {"double": True}, None, (0.25 * 0.5 + 0.25 * 1.5 + 0.25 * 0.5) / 2, 1),
    ],
)
def test_quantile_losses(network, learner, drawn, loss, error):
    config = configure(learner=learner, **network)
    online = Table(config, [[1, 3], [0, 0], [99, 99]], [[5, 5], [0, 6], [99, 99]], drawn)
    target = Table(config, [[0, 0]] * 3, [[0, 2], [-1, 8], [99, 99]])
    assert step(config, online, target) == close([loss, error, 2])


def test_iqn_with_munchausen_averages_each_quantile_over_the_next_policy():
    config = configure(learner=MUNCHAUSEN | {"munchausen_tau": 0.5}, head="iqn")
    online = Table(config, [[0, 8], [4, 4], [99, 99]], [[0, 0]] * 3, drawn=[[0.1, 0.6]])
    target = Table(config, [[0, 0]] * 3, [[2, 10], [6, 6], [99, 99]])
    # Both policies are (1/2, 1/2), and the mixed quantiles (4, 8).
    low, high = (1 - 0.9 * 0.5 * LN2 + 0.5 * (mixed + 0.5 * LN2) for mixed in (4, 8))
    loss = (0.1 * (low + high - 1) + 0.4 * (16 - low - high - 1)) / 2
    assert step(config, online, target) == close([loss, 4, 4])


def test_quantiles_with_rescaling_are_unsquashed_one_by_one():
    config = configure(learner=MAX | {"quantile_kappa": 0}, value_rescaling=True, **QUANTILE)
    online = Table(config, [[0, h(48)]] * 3, [[0, 0]] * 3)
    # Action 0 has the larger mean, 24, although its squashed quantiles have the smaller.
    target = Table(config, [[0, 0]] * 3, [[h(0), h(48)], [h(20), h(20)], [99, 99]])
    goals = [h(3), h(27)]
    loss = sum(0.25 * goal + 0.25 * (h(48) - goal) for goal in goals) / 2
    assert step(config, online, target, reward=3.0) == close([loss, h(48) / 2, 24])


@pytest.mark.parametrize(("settings", "best"), [(MAX, 0.75), ({}, -0.5)], ids=["max", "double"])
def test_hl_gauss_fits_a_bell_around_the_mean_target(settings, best):
    atoms = range(-4, 5)
    network = {"head": "hl_gauss", "c51_atoms": 9, "c51_min": -4, "c51_max": 4}
    config = configure(learner=settings, **network)

    def with_means(*means):  # all the chance is on the two outer atoms
        return logits(*([(4 - mean) / 8, *[0] * 7, (4 + mean) / 8] for mean in means))

    flat = logits(*[[1 / 9] * 9] * 3)
    online = Table(config, flat, with_means(0, 1, 3))
    target = Table(config, flat, with_means(0.75, -0.5, 3))
    density = [math.exp(-(((atom - 1 - 0.5 * best) / 0.75) ** 2) / 2) for atom in atoms]
    bell = [each / sum(density) for each in density]
    assert sum(p * atom for p, atom in zip(bell, atoms, strict=True)) == pytest.approx(
        1 + 0.5 * best, abs=1e-3
    )
    divergence = sum(p * math.log(9 * p) for p in bell)
    assert step(config, online, target) == close([divergence, divergence, 0])
