"""Over distinct patches, the trunks give the outputs and gradients of their dense layers."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from distributed_rl.agent import impala, numbering, patches, trunks
from distributed_rl.agent.inference import Inference
from distributed_rl.agent.learner import Learner
from distributed_rl.agent.linear import linear
from distributed_rl.agent.network import QNetwork, to_arrays
from distributed_rl.agent.patches import Patches
from distributed_rl.config.env import EnvConfig
from distributed_rl.envs.spec import Spec, describe, open_game
from tests.agent.examples import CPU, configure, observations, random_batch

KINDS = ["sprites", "identical", "blank", "noise", "one_bit"]


def images(kind, spec, count, rng):
    shape = (count, spec.stack, *spec.frame_shape)
    if kind == "noise":
        return torch.from_numpy(rng.integers(256, size=shape, dtype=np.uint8))
    batch = np.zeros(shape, np.uint8)
    if kind != "blank":
        batch[:] = rng.integers(256, size=(*shape[1:-1], 1))
    for image in batch:
        if kind == "sprites":
            for frame in image:
                top, left = rng.integers(spec.frame_shape[1:])
                frame[:, top : top + 5, left : left + 3] = rng.choice([90, 200])
        if kind == "one_bit":
            image[tuple(rng.integers(image.shape))] ^= 1 << rng.integers(8)
    return torch.from_numpy(batch)


def played(game, count):
    """Stacks of real frames, 7 steps apart."""
    spec, rng = describe([game], EnvConfig()), np.random.default_rng(0)
    env = open_game(game, EnvConfig(), spec, seed=0)
    env.reset()
    frames = np.array([env.step(rng.choice(list(env.names)))[0] for _ in range(7 * count)])
    return spec, torch.from_numpy(frames.reshape(count, 7, *spec.frame_shape)[:, :4].copy())


def results(trunk, inputs):
    """The output, and each parameter's gradient under a fixed random loss."""
    output = trunk(inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return [output, *torch.autograd.grad((output * weights).sum(), list(trunk.parameters()))]


def gap(ours, truth):
    return float((ours.detach() - truth.detach()).norm() / (truth.detach().norm() + 1e-12))


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("trunk", ["cnn", "impala"])
def test_outputs_and_every_gradient_equal_the_dense_layers(trunk, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    frame_shape = (
        int(rng.choice([1, 3])),
        *rng.integers(36, 90 if trunk == "cnn" else 44, 2).tolist(),
    )
    spec = Spec(frame_shape, stack=int(rng.integers(1, 6)), actions=2, atari=False)
    if trunk == "cnn":
        settings = {"motion_gain": rng.choice([1, 8])}
    else:
        settings = {"impala_width": 1, "impala_layer_norm": seed % 7 == 0}
        settings["impala_spectral_norm"] = seed % 2 == 0
    layers = QNetwork(configure(trunk=trunk, **settings), spec).trunk.eval()
    for layer in layers.modules():
        if isinstance(layer, torch.nn.LayerNorm):  # or rounding picks among a pool's equal inputs
            torch.nn.init.normal_(layer.weight, 1, 0.1)
    batch = images(KINDS[seed % len(KINDS)], spec, int(rng.choice([1, 2, 7])), rng)
    # Patches even where they do not pay, up to the last layer or to any before it.
    monkeypatch.setattr(patches, "MAX_DISTINCT_BLOCKS", 1)
    share = rng.choice([0.02, 0.2, np.inf, np.inf])
    monkeypatch.setattr(trunks if trunk == "cnn" else impala, "MAX_DISTINCT_SHARE", share)

    monkeypatch.setattr(numbering, "MIN_SLICE_IMAGES", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 3)

    found = layers.find_patches(batch, torch.float32)
    assert isinstance(found, Patches)
    for ours, dense in zip(results(layers, found), results(layers, batch), strict=True):
        assert gap(ours, dense) < (1e-4 if trunk == "cnn" else 1e-3)  # IMPALA sums far more terms


@pytest.mark.parametrize("seed", range(20))
def test_windows_share_a_number_exactly_if_they_are_equal(seed):
    rng = np.random.default_rng(seed)
    size, stride, padding = (int(rng.integers(low, 4)) for low in (1, 1, 0))
    cells = rng.integers(2, size=(rng.integers(1, 6), *rng.integers(4, 12, 2)), dtype=np.int32)
    grid = patches.Grid(cells, np.empty((2, 1))).above(size, stride, padding)

    padded = np.pad(cells, [(0, 0), (padding,) * 2, (padding,) * 2], constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
    windows = windows[:, ::stride, ::stride].reshape(*grid.numbers.shape, -1)
    assert np.array_equal(grid.windows[grid.numbers], windows)
    assert len(np.unique(grid.windows, axis=0)) == len(grid.windows)


def test_windows_with_one_hash_are_still_told_apart(monkeypatch):
    monkeypatch.setattr(numbering, "MIXER", np.uint64(0))  # read by the uncompiled function alone
    cells = np.array([[[5, 6, 5, 6, 7, 5]]], np.int32)
    corners, offsets = np.arange(5, dtype=np.uint32), (np.uint32(0), np.uint32(1))
    numbers = np.empty((1, 5), np.int32)
    numbering._number.py_func(cells, corners, offsets, np.inf, numbers)
    assert numbers.tolist() == [[0, 1, 0, 2, 3]]


@pytest.mark.parametrize("trunk", ["cnn", "impala"])
def test_a_game_takes_far_fewer_multiplications_and_noise_stays_dense(trunk, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # torch counts only its own
    spec, batch = played("pong", 16)
    network, counts = QNetwork(configure(trunk=trunk), spec).frozen(), []
    for inputs in batch, network.prepare(batch):
        with FlopCounterMode(display=False) as counter:
            network.trunk(inputs)
        counts.append(counter.get_total_flops())
    assert counts[1] < (0.25 if trunk == "cnn" else 0.7) * counts[0]
    noise = observations(spec, 16)
    assert network.prepare(noise) is noise


@pytest.mark.parametrize("motion_gain", [1, 8])
def test_in_bfloat16_it_is_about_as_near_to_float32_as_the_dense_layers_are(motion_gain):
    torch.manual_seed(0)
    spec, batch = played("ms_pacman", 32)
    layers = trunks.Cnn(configure(motion_gain=motion_gain).network, spec)
    truth = results(layers, batch)
    with torch.autocast("cpu", torch.bfloat16):
        dense = results(layers, batch)
        ours = results(layers, layers.find_patches(batch, torch.bfloat16))
    for exact, theirs, mine in zip(truth, dense, ours, strict=True):
        assert gap(mine, exact) < 2 * gap(theirs, exact)


@pytest.mark.parametrize("preset", ["dqn", "classic", "rainbow", "strong"])
def test_an_update_is_the_same_as_on_dense_layers(preset):
    spec, stacks = played("breakout", 12)
    config = configure(preset, learner={"precision": "float32", "batch_size": 6}, hidden=32)
    batch = random_batch(spec, 6)._replace(observation=stacks[:6], next_observation=stacks[6:])
    ours, dense = Learner(config, spec, CPU), Learner(config, spec, CPU)
    assert isinstance(ours.online.prepare(batch.observation), Patches)
    dense.online.prepare = copy.copy
    errors = []
    for learner in ours, dense:
        torch.manual_seed(0)
        errors.append(learner.update(batch))
    torch.testing.assert_close(*errors, atol=1e-4, rtol=1e-4)
    state, expected = ours.state()[1], dense.state()[1]
    for name in (name for name in state if name.endswith("exp_avg")):
        assert gap(torch.tensor(state[name]), torch.tensor(expected[name])) < 1e-3, name


@pytest.mark.parametrize("shape", [(64, 300, 100), (64, 100, 300), (8, 8, 200, 100), (2, 3, 4)])
def test_the_linear_product_and_its_gradients_equal_torch_s_own(shape):
    *batch, inputs, outputs = shape
    sizes = (*batch, inputs), (outputs, inputs), (outputs,)
    factors = [torch.randn(size, requires_grad=True) for size in sizes]
    ours, theirs = linear(*factors), functional.linear(*factors)
    assert gap(ours, theirs) < 1e-5
    gradients = [torch.autograd.grad(y.square().sum(), factors) for y in (ours, theirs)]
    assert max(map(gap, *gradients)) < 1e-5


@pytest.mark.parametrize("trunk", ["cnn", "impala"])
def test_a_frozen_network_follows_each_change_of_its_weights(trunk):
    spec, batch = played("pong", 8)
    config, legal = configure(trunk=trunk), np.ones((8, spec.actions), bool)
    inference = Inference(config, spec, CPU, torch.float32, exploring=False)
    for _ in range(2):
        source = QNetwork(config, spec).eval()
        inference.load(to_arrays(source.state_dict()))
        expected = source(batch, torch.from_numpy(legal)).detach()
        for _ in range(2):
            np.testing.assert_allclose(inference(batch.numpy(), legal), expected, atol=1e-4)
