"""The ONNX model and the torch module, against `load_policy` in a Gymnasium loop."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import FrameStackObservation
from torch import nn

from distributed_rl import InputError, RunError, export, load_policy
from distributed_rl.agent.network import QNetwork, to_arrays
from distributed_rl.cli.main import main
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs import gym
from distributed_rl.envs.spec import describe
from distributed_rl.evaluation.export import OnnxExporter
from distributed_rl.runs import checkpoint
from tests.faults import full_disk
from tests.toy_envs import Shelf

STORED = Path(__file__).parents[1] / "runs" / "stored"
EVERYTHING = "tests.exported_envs:Everything"
SCREENS = np.random.default_rng(0).integers(256, size=(5, 4, 84, 84, 3), dtype=np.uint8)


class Branches(nn.Flatten):
    def __init__(self, shape):
        super().__init__()

    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() < 1000 else -inputs)


class CountsItsBatch(Branches):
    def forward(self, inputs):
        return inputs.reshape(inputs.shape[0], -1) if inputs.shape[1] == 4 else None


class JoinsParts(Branches):
    def forward(self, parts):
        return torch.cat([part.flatten(1)[:, :4] for part in parts.values()], 1)


@pytest.fixture
def save(tmp_path):
    """A checkpoint in which no parameter or statistic has the value that it starts with."""

    def save(games="CartPole-v1", env=(), **network):
        settings = {"games": games, "env": dict(env), "network": {"hidden": 16} | network}
        config = load(Config, [settings, {"replay.first_priority": "max"}])
        spec = describe(config.games, config.env)
        torch.manual_seed(0)
        weights = to_arrays(QNetwork(config, spec).state_dict())
        rng = np.random.default_rng(0)
        for name, array in weights.items():
            array += rng.uniform(0, 0.1, array.shape) * (array.ndim < 2)
            array *= 1e-6 if games == EVERYTHING and name.endswith(".scale") else 1
        saved = checkpoint.Checkpoint(
            config, spec, checkpoint.Counters(7), config.games, weights, None
        )
        checkpoint.write(tmp_path / "saved", saved)
        return tmp_path / "saved"

    return save


@pytest.fixture
def exported(tmp_path, monkeypatch):
    second_try = mock.Mock(wraps=torch.export.export)  # which takes several times as long
    monkeypatch.setattr(torch.export, "export", second_try)

    def exported(source, **options):
        export(source, onnx=tmp_path / "policy.onnx", **options)
        assert not second_try.called or "CountsItsBatch" in load_policy(source).config.network.trunk
        return onnxruntime.InferenceSession((tmp_path / "policy.onnx").read_bytes())

    return exported


def flat(value, name="observation"):
    """A batch of one, by the names of the model's inputs."""
    if isinstance(value, dict | tuple):
        inner = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, each in inner for k, v in flat(each, f"{name}.{key}").items()}
    return {} if isinstance(value, str) else {name: np.asarray(value)[None]}


def tensors(value):
    if isinstance(value, dict):
        return {key: tensors(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(tensors, value))
    return None if isinstance(value, str) else torch.tensor(np.asarray(value)[None])


def first_q_values(policy, observation):
    policy.reset()
    return policy.q_values(observation)


def assert_agree(found, expected):
    scale = np.abs(expected[np.isfinite(expected)]).max()
    np.testing.assert_allclose(found, expected, atol=1e-4 * scale)


def assert_plays_alike(source, session, stack=None):
    policy = load_policy(source)
    env = gym.make(policy.game, policy.config.env)
    env = FrameStackObservation(env, stack, padding_type="zero") if stack else env
    has_memory, is_over = policy.config.network.has_memory, True
    state = np.ones((1, 2, 16), np.float32)  # the start of an episode clears it
    action, reward = 1, 3.0
    for seed in range(12):
        if is_over:
            observation, info = env.reset(seed=seed)
            policy.reset()
        mask, others = info.get("action_mask"), {}
        if mask is not None:
            others["action_mask"] = np.hstack(mask).astype(bool)[None]
        if has_memory:
            others["state"], others["episode_start"] = state, np.array([is_over])
            others["previous_action"] = np.array([action])
            others["previous_reward"] = np.array([reward], np.float32)
        expected = policy.q_values(observation, action_mask=mask, reward=reward)
        found = session.run(None, flat(observation) | others)
        assert_agree(found[0][0], expected)
        ours = policy.module(tensors(observation), **{k: torch.tensor(others[k]) for k in others})
        assert_agree((ours[0] if has_memory else ours)[0].detach(), expected)
        state, action = found[-1], int(expected.argmax())
        choice = json.loads(session.get_modelmeta().custom_metadata_map["actions"])[action]
        observation, reward, terminated, truncated, info = env.step(choice)
        is_over = terminated or truncated


@pytest.mark.parametrize(
    ("games", "stack", "network"),
    [
        ("CartPole-v1", None, {"dueling": False, "layer_norm": False}),
        ("CartPole-v1", 3, {"head": "hl_gauss", "standardize": True, "value_rescaling": True}),
        ("Taxi-v4", None, {"head": "c51", "noisy": True, "two_streams": True}),
        ("FrozenLake-v1", 3, {"head": "quantile", "value_rescaling": True}),
        ("Blackjack-v1", None, {"head": "iqn", "noisy": True, "two_streams": True}),
        ("tests.exported_envs:Switchboard", None, {"head": "iqn", "memory": "lstm"}),
        ("tests.toy_envs:Shelf-v0", 2, {"memory": "lstm"}),
        (EVERYTHING, None, {"standardize": True}),
        (EVERYTHING, None, {"trunk": "tests.evaluation.test_export:JoinsParts"}),
        ("CartPole-v1", None, {"trunk": "tests.agent.examples:Stateful"}),
        ("tests.toy_envs:Direction-v0", 4, {"trunk": "tests.agent.examples:SmallConvolution"}),
    ],
)
def test_the_model_and_the_module_play_as_the_policy_does(save, exported, games, stack, network):
    source = save(games, {"frame_stack": stack}, **network)
    assert_plays_alike(source, exported(source), stack)


@pytest.mark.parametrize(
    ("env", "network"),
    [
        ({}, {"motion_gain": 4}),
        ({"grayscale": False, "screen_size": 42}, {"motion_gain": 2, "memory": "lstm"}),
        ({}, {"trunk": "impala", "impala_width": 1, "impala_layer_norm": True, "head": "iqn"}),
    ],
)
def test_atari_has_each_games_own_actions(save, exported, env, network):
    source = save("pong,breakout", env, **network)
    session, policy = exported(source, game="pong"), load_policy(source, "pong")
    screens = SCREENS[:, :, :42, :42] if env else SCREENS[..., 0]
    inputs = {"observation": screens}
    if env:
        inputs |= {"state": np.zeros((5, 2, 16), np.float32), "episode_start": np.ones(5, bool)}
        inputs |= {"previous_action": np.full(5, -1), "previous_reward": np.ones(5, np.float32)}
    q_values = session.run(["q_values"], inputs)[0]
    assert q_values.shape == (5, 6)
    assert_agree(q_values, np.array([first_q_values(policy, each) for each in screens]))

    pixels = torch.tensor(screens, dtype=torch.float32, requires_grad=True)
    ours = policy.module(pixels)
    (ours[0] if env else ours)[0].max().backward()
    assert pixels.grad[0].any() and not pixels.grad[1:].any()
    assert np.array_equal(pixels.detach(), screens)


def test_a_mask_may_be_left_out_of_a_batch_of_any_size(save, exported):
    source = save("Taxi-v4")
    states = np.arange(40)
    [q_values] = exported(source).run(None, {"observation": states})
    assert_agree(q_values, load_policy(source).q_values(states))


@pytest.mark.parametrize("run", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_stored_runs_give_the_q_values_that_they_gave_then(run, exported):
    session = exported(run)
    expected = np.array(json.loads((run / "expected_q_values.json").read_text()))
    if "flattened" in run.name:  # its network sees the mask, so that cannot be lifted
        assert_plays_alike(run, session)
        found = load_policy(run).module(tensors(Shelf.showing(0)), torch.ones(1, 3))
        assert_agree(found.detach(), expected[:1])
    else:
        shape = session.get_inputs()[0].shape[1:]
        screens = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        assert_agree(session.run(None, {"observation": screens[None]})[0][0], expected)


def test_the_module_is_a_copy_with_a_true_gradient(save):
    policy = load_policy(save(standardize=True))
    module, observation = policy.module, torch.tensor([[0.1, -0.2, 0.05, 0.3]])
    assert not any(each.training for each in module.modules())
    slopes = torch.autograd.functional.jacobian(module, observation)[0, :, 0]
    nudges = 1e-3 * np.eye(4)
    above, below = (policy.q_values(observation.numpy() + each) for each in (nudges, -nudges))
    np.testing.assert_allclose(slopes.T, (above - below) / 2e-3, atol=2e-3)
    before = policy.q_values(observation[0].numpy())
    module.network.zero_head()
    assert np.array_equal(policy.q_values(observation[0].numpy()), before)
    with pytest.raises(InputError, match=r"shape \[batch, 4\], not a Tensor of shape \[4\]"):
        module(observation[0])


def test_the_command_prints_its_result_and_nothing_else(save, tmp_path, capfd, plain_logging):
    path = tmp_path / "new" / "policy.onnx"
    assert main(["export", str(save()), f"--onnx={path}", "--json"]) == 0
    out, err = capfd.readouterr()
    result = json.loads(out)
    assert result["inputs"] == {"observation": {"dtype": "float32", "shape": ["batch", 4]}}
    assert result["outputs"] == {"q_values": {"dtype": "float32", "shape": ["batch", 2]}}
    assert not err and list(path.parent.iterdir()) == [path]
    assert main(["export", str(tmp_path / "saved"), f"--onnx={path}"]) == 0
    assert "q_values: float32 [batch, 2]" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("saved", "--onnx=policy.onnx"),
        ("saved --onnx=config.yaml", "name an .onnx file"),
        ("missing --onnx=a.onnx", "does not exist"),
        ("saved --onnx=a.onnx", "say which, with --game"),
        ("saved --onnx=a.onnx --game=pong", "cannot play pong"),
        ("saved --onnx=saved/checkpoint.json/a.onnx --game=CartPole-v1", "cannot write"),
    ],
)
def test_bad_input_is_one_line(save, monkeypatch, capfd, plain_logging, arguments, message):
    monkeypatch.chdir(save("CartPole-v1,tests.evaluation.test_export:Pole").parent)
    assert main(["export", *arguments.split()]) == 2
    [line] = capfd.readouterr().err.splitlines()
    assert message in line and not list(Path().rglob("*.onnx*"))


class Pole(CartPoleEnv):
    pass


def test_a_missing_extra_is_named(save, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"pip install 'distributed-rl\[onnx\]'"):
        export(save(), onnx=tmp_path / "policy.onnx")


def test_a_wrong_model_or_a_full_disk_leaves_the_old_file(save, tmp_path, monkeypatch):
    source, path = save(), tmp_path / "policy.onnx"
    path.write_bytes(b"old")
    with full_disk(100), pytest.raises(RunError, match="cannot write"):
        export(source, onnx=path)
    convert = OnnxExporter._converted

    def spoil(self, dynamo):
        self._policy.module.network.head.bias.data += 0.01
        return convert(self, dynamo=False)

    monkeypatch.setattr(OnnxExporter, "_converted", spoil)
    with pytest.raises(RunError, match="differ from the policy's"):
        export(source, onnx=path)
    assert path.read_bytes() == b"old" and sorted(tmp_path.iterdir()) == [path, source]


def test_a_trunk_that_cannot_be_traced_is_converted_or_refused(save, exported, capfd):
    source = save(trunk="tests.evaluation.test_export:CountsItsBatch")
    assert_plays_alike(source, exported(source))
    with pytest.raises(InputError, match=r"cannot export network.trunk=.*Branches"):
        exported(save(trunk="tests.evaluation.test_export:Branches"))
    assert capfd.readouterr() == ("", "")
