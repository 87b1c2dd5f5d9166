import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from distributed_rl.agent.impala import Impala
from distributed_rl.agent.inference import Inference
from distributed_rl.agent.layers import NoisyLinear, QuantileEmbedding, SpectralConvolution
from distributed_rl.agent.learner import Learner
from distributed_rl.agent.network import QNetwork, check_network, to_arrays
from distributed_rl.agent.trunks import FoldedConvolution
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import InputError
from distributed_rl.replay.batch import to_numpy
from tests.agent.examples import CPU, PICTURES, VECTORS, configure, observations, random_batch

ATARI = Spec((1, 84, 84), stack=4, actions=18, atari=True)
OWN = "tests.agent.examples:"
VARIANTS = {
    "dqn": configure(),
    "rainbow": configure("rainbow", hidden=32),
    "strong": configure("strong", hidden=32, impala_width=1, impala_layer_norm=True),
    "quantile": configure(head="quantile", quantiles=7, value_rescaling=True, dueling=False),
    "own": configure(trunk=f"{OWN}Stateful", head="iqn", hidden=32),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(4, 84, 84), (12, 37, 50), (1, 36, 39)])
def test_the_folded_convolution_and_its_gradient_equal_a_plain_one(shape):
    folded = FoldedConvolution(Spec(shape, 1, 2, atari=False), 8)
    pixels = torch.randint(256, (3, *shape), dtype=torch.uint8)
    ours, plain = folded(pixels), functional.conv2d(pixels / 255, folded.weight, folded.bias, 4)
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(y.square().mean(), folded.weight) for y in (ours, plain)]
    torch.testing.assert_close(*gradients)


def test_motion_gain_amplifies_each_frame_s_difference_from_the_stack_s_mean():
    folded = FoldedConvolution(Spec((3, 36, 36), 4, 2, atari=False), 8, motion_gain=8)
    pixels = torch.randint(256, (2, 4, 3, 36, 36), dtype=torch.uint8)
    still = (pixels / 255).mean(1, keepdim=True)
    amplified = (still + 8 * (pixels / 255 - still)).flatten(1, 2)
    plain = functional.conv2d(amplified, folded.weight, folded.bias, 4)
    torch.testing.assert_close(folded(pixels.flatten(1, 2)), plain, atol=1e-4, rtol=0)


def test_the_default_network_keeps_the_tensors_that_checkpoints_name():
    weights = {
        "trunk.layers.0": (32, 4, 8, 8),
        "trunk.layers.2": (64, 32, 4, 4),
        "trunk.layers.4": (64, 64, 3, 3),
        "hidden": (512, 3136),
        "norm": (512,),
        "head": (19, 512),
    }
    expected = {f"{name}.weight": shape for name, shape in weights.items()}
    expected |= {f"{name}.bias": shape[:1] for name, shape in weights.items()}
    assert {k: v.shape for k, v in QNetwork(configure(), ATARI).state_dict().items()} == expected


@pytest.mark.parametrize("two_streams", [False, True])
def test_dueling_centres_advantages_on_the_legal_actions_alone(two_streams):
    network = QNetwork(configure(two_streams=two_streams), Spec((3,), 1, 3, atari=False))
    outputs = torch.tensor([10.0, 1, 3, 50])  # the value, then the advantages
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.zero_()
        network.head.bias.copy_(outputs[two_streams:])
        if two_streams:
            network.value.bias.fill_(outputs[0])
    legal = torch.tensor([[True, True, False], [True, True, True], [False, True, False]])
    q = network(observations(VECTORS, 3), legal)
    assert q.tolist() == [[9, 11, -np.inf], [-7, -5, 42], [-np.inf, 10, -np.inf]]


@pytest.mark.parametrize("head", ["c51", "quantile", "iqn"])
def test_an_illegal_action_s_weights_change_no_legal_action_s_distribution(head):
    network = QNetwork(configure(head=head, two_streams=True), VECTORS).eval()
    batch = random_batch(VECTORS, 4)
    before = network.predict(batch.observation, batch.legal).outputs
    network.head.bias.detach().view(-1, VECTORS.actions)[:, -1].normal_(5, 1)
    after = network.predict(batch.observation, batch.legal).outputs
    assert torch.equal(before[..., :-1], after[..., :-1])
    assert (before[..., -1] != after[..., -1]).all()


@pytest.mark.parametrize("layer_norm", [False, True])
def test_impala_equals_the_textbook_layers(layer_norm):
    trunk = Impala(configure(trunk="impala", impala_layer_norm=layer_norm).network, ATARI).eval()
    observation = observations(ATARI, 2)

    def residual(layer, maps):
        weight = layer.weight / torch.linalg.matrix_norm(layer.weight.flatten(1), 2)
        return functional.conv2d(maps.relu(), weight, layer.bias, padding=1)

    maps = observation.flatten(1, 2) / 255
    for stage, channels in zip(trunk.stages[:3], (32, 64, 64), strict=True):
        maps = functional.max_pool2d(stage.entry(maps), 3, 2, 1)
        assert maps.shape[1] == channels
        maps = functional.group_norm(maps, 1) if layer_norm else maps
        for block in stage.blocks:
            maps = maps + residual(block[3], residual(block[1], maps))
    expected = functional.adaptive_max_pool2d(maps.relu(), 6).permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(trunk(observation), expected, rtol=1e-4, atol=1e-4)
    assert trunk.features == expected.shape[1] == 2304


@pytest.mark.parametrize(("pool", "features"), [(6, 6 * 5 * 32), (2, 4 * 32), (None, 6 * 5 * 32)])
def test_impala_never_pools_to_more_than_it_has(pool, features):
    trunk = Impala(configure(trunk="impala", impala_width=1, impala_pool=pool).network, PICTURES)
    assert trunk(observations(PICTURES, 1)).shape == (1, trunk.features) == (1, features)


def test_every_impala_convolution_gets_bfloat16_with_channels_last():
    network, seen = QNetwork(VARIANTS["strong"], PICTURES, torch.bfloat16), []
    for stage in network.trunk.stages[:3]:
        for layer in stage, *(block[i] for block in stage.blocks for i in (1, 3)):
            layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    batch = random_batch(PICTURES, 2)
    assert network(batch.observation, batch.legal).dtype == torch.float32
    assert [(maps.dtype, maps.stride(1)) for maps in seen] == [(torch.bfloat16, 1)] * 15


def test_spectral_norm_follows_a_changed_weight_in_float32_under_autocast():
    layer = SpectralConvolution(8)
    nn.init.normal_(layer.weight)
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(500):
            ours = layer.normalised_weight()
    exact = layer.weight / torch.linalg.matrix_norm(layer.weight.flatten(1), 2)
    torch.testing.assert_close(ours, exact)
    probe = torch.randn_like(exact)
    gradients = [torch.autograd.grad(weight, layer.weight, probe) for weight in (ours, exact)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_a_noisy_layer_has_the_mean_and_variance_of_factorised_noise():
    layer = NoisyLinear(4, 3, sigma=0.5)
    inputs = torch.tensor([1.0, -2, 0, 3]).expand(40_000, 2, 4)
    outputs = layer(inputs).detach()
    assert torch.equal(outputs[:, 0], outputs[:, 1])
    plain = functional.linear(inputs[0, 0], layer.weight, layer.bias).detach()
    size = (2 / np.pi) ** 0.5  # E[f(ε)²] = E|ε|
    variance = 0.25**2 * size * (size * 14 + 1)
    assert outputs[:, 0].mean(0).tolist() == pytest.approx(plain.tolist(), abs=0.02)
    assert outputs[:, 0].var(0).tolist() == pytest.approx([variance] * 3, rel=0.04)
    torch.testing.assert_close(layer.eval()(inputs)[0, 0], plain)


def test_iqn_embeds_a_fraction_as_cosines():
    embedding = QuantileEmbedding(4, 4)
    nn.init.eye_(embedding.weight)
    nn.init.constant_(embedding.bias, 0.75)
    result = embedding(torch.tensor([[1 / 3]]))  # the cosines are 1, 0.5, −0.5 and −1
    assert result.flatten().tolist() == pytest.approx([1.75, 1.25, 0.25, 0])


def trained(name, spec, precision):
    config = VARIANTS[name]
    settings = config.learner.model_copy(update={"precision": precision, "lr": 1e-3})
    config = config.model_copy(update={"learner": settings})
    learner = Learner(config, spec, CPU)
    for _ in range(2):
        learner.update(random_batch(spec, 4))
    return config, learner


@pytest.mark.parametrize("spec", [PICTURES, VECTORS])
@pytest.mark.parametrize("name", VARIANTS)
def test_evaluation_is_deterministic_whatever_else_is_in_the_batch(name, spec):
    config, learner = trained(name, spec, "float32")
    infer = Inference(config, spec, CPU, torch.float32, exploring=False)
    infer.load(learner.weights())
    batch, generator = to_numpy(random_batch(spec, 5)), torch.get_rng_state()
    q = infer(batch.observation, batch.legal)
    assert np.array_equal(np.isfinite(q), batch.legal)
    for row in range(5):
        alone = infer(batch.observation[[row]], batch.legal[[row]])
        np.testing.assert_allclose(alone[0], q[row], rtol=1e-4, atol=1e-4)
    assert np.array_equal(infer(batch.observation, batch.legal), q)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", VARIANTS)
def test_workers_and_the_target_compute_the_learner_s_function_and_never_drift(name, precision):
    config, learner = trained(name, PICTURES, precision)
    infer = Inference(config, PICTURES, CPU, getattr(torch, precision), exploring=True)
    infer.load(learner.weights())
    learner.load(learner.weights())
    learner.online.trunk.eval()
    batch = random_batch(PICTURES, 3)
    for seed in range(3):
        torch.manual_seed(seed)
        expected = learner.online(batch.observation, batch.legal).detach()
        torch.manual_seed(seed)
        played = infer(batch.observation.numpy(), batch.legal.numpy())
        torch.manual_seed(seed)
        for q in torch.from_numpy(played), learner.target(batch.observation, batch.legal):
            torch.testing.assert_close(q, expected)


@pytest.mark.parametrize("name", ["rainbow", "strong"])
def test_a_worker_s_environments_get_their_own_noise_at_each_step(name):
    infer = Inference(VARIANTS[name], VECTORS, CPU, torch.float32, exploring=True)
    same = np.ones((4, 1, 3), np.float32), np.ones((4, 5), bool)
    assert len({tuple(row) for _ in range(2) for row in infer(*same)}) == 8


@pytest.mark.parametrize("name", VARIANTS)
def test_every_parameter_gets_a_gradient(name):
    _, learner = trained(name, PICTURES, "float32")
    assert [k for k, v in learner.online.named_parameters() if not v.grad.any()] == []


@pytest.mark.parametrize(
    ("spec", "shape", "scale"), [(PICTURES, (4, 44, 38), 255), (VECTORS, (3,), 1)]
)
def test_a_user_s_trunk_gets_the_documented_input(spec, shape, scale):
    trunk = QNetwork(configure(trunk=f"{OWN}Unchanged", hidden=2), spec).trunk
    observation = observations(spec, 2)
    assert trunk.module.shape == shape
    torch.testing.assert_close(trunk(observation), observation.flatten(1) / scale)


@pytest.mark.parametrize(
    ("trunk", "message"),
    [
        ("no_such_module:Net", "cannot import it: ModuleNotFoundError"),
        (f"{OWN}Missing", "cannot import it: .*no attribute 'Missing'"),
        (f"{OWN}configure", "not a subclass of torch.nn.Module"),
        ("torch.nn:Conv2d", r"cannot build it as Conv2d\(\(3,\)\): TypeError"),
        (f"{OWN}WrongSize", r"cannot call it on a batch of shape \(2, 3\): RuntimeError"),
        (f"{OWN}TwoResults", "one tensor, not a tuple"),
        (f"{OWN}LosesTheBatch", r"\[batch, features\], not torch.float32 \[6\]"),
    ],
)
def test_a_broken_trunk_is_named_in_one_line(trunk, message):
    with pytest.raises(InputError, match=f"^network.trunk={trunk}: .*{message}") as error:
        check_network(configure(trunk=trunk), VECTORS)
    assert "\n" not in str(error.value)


def test_weights_of_a_trunk_that_has_changed_since_are_refused():
    config = VARIANTS["own"]
    weights = to_arrays(QNetwork(config, VECTORS).state_dict())
    check_network(config, VECTORS, weights)
    weights["trunk.module.1.bias"] = np.zeros(13, np.float32)
    with pytest.raises(InputError, match=r"do not fit network.trunk=.*trunk.module.1.bias"):
        check_network(config, VECTORS, weights)
