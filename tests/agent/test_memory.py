import itertools

import numpy as np
import pytest
import torch
from torch import nn

from distributed_rl import InputError
from distributed_rl.agent import worker
from distributed_rl.agent.learner import Learner
from distributed_rl.agent.lstm import Lstm
from distributed_rl.agent.unroll import loss_of, transitions
from distributed_rl.envs.spec import describe
from distributed_rl.replay.sequences import SequenceShard
from distributed_rl.runs.run_config import config_of_run
from tests.agent.examples import CPU, MUNCHAUSEN
from tests.own_envs import Auction, Chain, Robot

SMALL = {
    "network.hidden": 16,
    "learner.precision": "float32",
    "learner.zero_head": False,
    "replay": {"sequence_steps": 6, "burn_in_steps": 4, "segment_steps": 12},
    "learner.n_step": 5,
}


def test_the_lstm_and_its_gradients_equal_torchs_run_on_each_episode_alone():
    torch.manual_seed(0)
    ours, theirs = Lstm(5, 7), nn.LSTM(5, 7)
    order = torch.arange(28).view(4, 7)[[0, 1, 3, 2]].flatten()  # torch has the output gate last
    pairs = [
        (ours.input.weight, theirs.weight_ih_l0),
        (ours.input.bias, theirs.bias_ih_l0),
        (ours.recurrent, theirs.weight_hh_l0),
    ]
    with torch.no_grad():
        theirs.bias_hh_l0.zero_()
        for own, other in pairs:
            other.copy_(own[order])
    inputs, state = torch.randn(12, 4, 5, requires_grad=True), torch.randn(4, 2, 7)
    first, weights = torch.rand(12, 4) < 0.25, torch.randn(12, 4, 7)
    first[0] = torch.tensor([True, False, False, False])

    outputs, last = ours(inputs, first, state)
    columns = []
    for row in range(4):
        edges, pieces = sorted({0, 12, *first[:, row].nonzero()[:, 0].tolist()}), []
        for start, end in itertools.pairwise(edges):
            before = None if first[start, row] else tuple(state[row, :, None])
            piece, after = theirs(inputs[start:end, row], before)
            pieces.append(piece)
        columns.append(torch.cat(pieces))
        torch.testing.assert_close(last[row], torch.cat(after))
    expected = torch.stack(columns, 1)
    torch.testing.assert_close(outputs, expected)
    own, other = (
        torch.autograd.grad((each * weights).sum(), [inputs, *parameters])
        for each, parameters in zip((outputs, expected), zip(*pairs, strict=True), strict=True)
    )
    torch.testing.assert_close(own[0], other[0])
    torch.testing.assert_close([gradient[order] for gradient in own[1:]], list(other[1:]))


def played(monkeypatch, *sources):
    """A learner whose shard has three rounds played with its weights, and their Q-values."""
    config = config_of_run(["r2d2", SMALL, *sources])
    spec, acted_on, choose = describe(config.games, config.env), [], worker.epsilon_greedy
    monkeypatch.setattr(worker, "epsilon_greedy", lambda q, *a: acted_on.append(q) or choose(q, *a))
    learner = Learner(config, spec, CPU, SequenceShard(config, spec, 1000, CPU))
    player = worker.Worker(config, spec, config.games * 2, np.random.SeedSequence(0), CPU)
    for _ in range(3):
        learner.shard.add(player.collect(np.full(2, 0.5), 10**9, 0, learner.weights())[1])
    return learner, np.array(acted_on)


@pytest.mark.parametrize(
    "settings",
    [
        {"games": "CartPole-v1", "network.standardize": False},
        {"games": Auction, "network.head": "quantile"},
        {"games": Robot, "network.head": "c51", "replay.burn_in_steps": 0},
        {"games": "breakout", "env": {"frame_stack": 2, "max_frames": 100}},
    ],
    ids=["vectors", "masks", "parts", "atari"],
)
def test_the_learners_unroll_gives_the_q_values_that_the_worker_acted_on(settings, monkeypatch):
    learner, acted_on = played(monkeypatch, settings)
    sequences = learner.shard.sample(40)
    assert sequences.first[:, 5:].any() and not sequences.first.all()
    batch = transitions(sequences, learner._config.burn_in_steps, learner.online, learner.target)
    serial, slot = np.divmod(sequences.key.numpy()[:, None], 12)
    start, env = serial // 2 * 12 + np.minimum(slot // 3 * 3, 6), serial % 2
    for network in learner.online, learner.target:
        now = network(batch.observation, batch.legal).detach().view(40, 6, -1)
        later = network(batch.next_observation, batch.next_legal).detach().view(40, 6, -1)
        np.testing.assert_allclose(now, acted_on[start + np.arange(6), env], atol=1e-4)
        np.testing.assert_allclose(later, acted_on[start + sequences.later.numpy(), env], atol=1e-4)


def test_nothing_is_learned_across_an_episodes_end_or_from_the_burn_in(monkeypatch):
    learner, _ = played(monkeypatch, {"games": Chain, "env.kwargs.length": 5})
    sequences = learner.shard.sample(40)
    sequences.observation.requires_grad_()
    batch = transitions(sequences, 4, learner.online, learner.target)
    q = learner.online(batch.observation, batch.legal).view(40, 6, -1)
    [gradient] = torch.autograd.grad(q[:, -1].sum(), sequences.observation)
    episode = sequences.first.cumsum(1)
    times = torch.arange(episode.shape[1])
    expected = (episode == episode[:, 9:10]) & (times >= 4) & (times <= 9)
    assert torch.equal(gradient.flatten(2).ne(0).any(2), expected)


def test_a_sequences_loss_and_priority_are_those_of_its_steps(monkeypatch):
    learner, _ = played(monkeypatch, {"games": Chain, "env.kwargs.length": 2})
    sequences, networks = learner.shard.sample(10), (learner.online, learner.target)
    learner.online.eval()
    steps = learner.objective(transitions(sequences, 4, *networks), *networks)
    ours = loss_of(learner.objective, sequences, *networks)
    assert not sequences.is_step.all()
    for row, is_step in enumerate(sequences.is_step):
        errors = steps.error.view(10, 6)[row, is_step].abs()
        torch.testing.assert_close(ours.loss[row].detach(), errors.square().sum() / 6)
        torch.testing.assert_close(ours.error[row], 0.9 * errors.max() + 0.1 * errors.mean())


@pytest.mark.parametrize(
    "settings",
    [
        {"network.head": "hl_gauss", "learner.optimizer": "muon"},
        {"network": {"head": "iqn", "noisy": True, "two_streams": True}, "learner": MUNCHAUSEN},
        {
            "learner.objective": "tests.agent.examples:PredictsReward",
            "learner.precision": "bfloat16",
        },
    ],
)
def test_every_variant_learns_with_memory(settings, monkeypatch):
    learner, _ = played(monkeypatch, {"games": Auction}, settings)
    first, _, last = learner.train(3), learner.train(25), learner.train(3)
    assert last.loss < first.loss
    assert learner.online.memory.lstm.recurrent.grad.any()


def test_a_batch_is_fitted_to_whole_sequences_and_one_that_is_not_is_refused():
    settings = {"games": Chain, "replay.sequence_steps": 7, "learner.count": 3}
    assert config_of_run(["r2d2", settings]).learner.batch_size % 21 == 0
    assert config_of_run(["r2d2", "debug"]).draws_per_learner == 1
    with pytest.raises(InputError, match="multiple of 21"):
        config_of_run(["r2d2", settings, {"learner.batch_size": 60}])
