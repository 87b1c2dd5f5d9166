"""A captured update must do what an eager one does.

Each test runs on a GPU with a CUDA graph, and on the CPU with a recording that has a graph's
limits: no Python runs again, and every tensor stays where it was.
"""

import contextlib
import gc
import itertools
import re

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from distributed_rl.agent import proof
from distributed_rl.agent.graph import undone
from distributed_rl.agent.learner import Learner
from distributed_rl.agent.memory import Past
from distributed_rl.agent.worker import Worker
from distributed_rl.envs.spec import describe
from distributed_rl.replay.batch import take, to_numpy
from distributed_rl.replay.segments import SegmentWriter
from distributed_rl.replay.sequences import SequenceWriter, shard_for
from distributed_rl.replay.shard import Shard
from tests.agent.examples import (
    CPU,
    MUNCHAUSEN,
    ON_GPU,
    PICTURES,
    configure,
    observations,
    on_each_device,
    random_batch,
)
from tests.own_envs import Robot

BATCH = 4
SMALL = {
    "network.hidden": 32,
    "learner": {"batch_size": BATCH, "target_period_updates": 3},
    "replay.segment_steps": 64,
}
SEQUENCES = {"replay": {"sequence_steps": 2, "burn_in_steps": 2}}
AGENTS = {
    **{preset: configure(preset, SMALL) for preset in ("dqn", "classic", "rainbow", "strong")},
    "quick": configure("quick", SMALL, learner={"target_tau": 0.5}, c51_widen=True),
    "the_rest": configure(
        SMALL,
        learner=MUNCHAUSEN | {"munchausen_policy": "target"},
        trunk="impala",
        impala_width=1,
        impala_layer_norm=True,
        head="quantile",
        value_rescaling=True,
    ),
    "r2d2": configure("r2d2", SMALL, SEQUENCES),
    "own_trunk": configure(SMALL, trunk="tests.agent.examples:Stateful"),
    "own_objective": configure(SMALL, learner={"objective": "tests.agent.examples:PredictsReward"}),
}


@pytest.fixture(autouse=True)
def only_what_a_gpu_runs(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)


class Recording(TorchDispatchMode):
    """Stands in for `Captured` on the CPU, and refuses what a CUDA graph cannot hold."""

    def __init__(self, function, state):
        super().__init__()
        self.calls = []
        # A tensor made without a device lands on "meta", and fails where it meets a real one.
        with undone(state), torch.device("meta"), self:
            self.output = function()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, inputs = operator.overloadpacket.__name__, (args, kwargs or {})
        assert torch.Tag.data_dependent_output not in operator.tags, f"{name} waits for the device"
        assert name != "lift_fresh", "a tensor is made from data on the host"
        if name in ("index", "index_put_"):
            assert all(i is None or i.dtype != torch.bool for i in args[1]), "a mask as an index"
        else:
            assert torch.Tag.dynamic_output_shape not in operator.tags, f"{name} varies in shape"
        pinned = tree_map_only(torch.Tensor, torch.Tensor.detach, inputs)
        result = operator(*args, **inputs[1])
        only_views = operator.is_view or torch.Tag.inplace_view in operator.tags
        if operator.namespace == "aten" and not only_views:
            outputs = [y.detach() if torch.is_tensor(y) else None for y in tree_leaves(result)]
            self.calls.append((operator, *pinned, outputs))
        return result

    @torch.no_grad()
    def __call__(self):
        for operator, args, kwargs, outputs in self.calls:
            for output, value in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=True):
                if output is not None and output.data_ptr() != value.data_ptr():
                    output.copy_(value)
        return self.output

    def changed_storages(self):
        """Those that are written to, but were not made by the function."""
        made, changed = set(), set()
        for operator, args, _, outputs in self.calls:
            for argument, value in zip(operator._schema.arguments, args, strict=False):
                if argument.alias_info and argument.alias_info.is_write:
                    changed |= storages(tree_leaves(value))
            if not operator._schema.is_mutable:
                made |= storages(outputs) - storages(tree_leaves(args))
        return changed - made


class RecordedLearner(Learner):
    def _run(self, update):
        self._captured = self._captured or Recording(update, self.mutable_tensors())
        return super()._run(self._captured)


def storages(values):
    return {value.untyped_storage().data_ptr() for value in values if torch.is_tensor(value)}


def segments(config, count):
    legal = np.tile(np.arange(PICTURES.actions) < 4, (count, 1))
    writer = SegmentWriter(PICTURES, legal, config.segment_steps, config.learner.n_step, 0.9)
    past = Past.none(config, PICTURES, count)
    facts = {"previous_action": past.action, "raw_reward": past.reward, "state": past.state + 0.1}
    if config.network.has_memory:
        writer = SequenceWriter(config, PICTURES, legal)
    while not writer.full:
        ended = torch.rand(count).numpy() < 0.05
        frame = observations(PICTURES, count)[:, 0].numpy()
        writer.observe(frame, torch.randn(count).numpy(), ended, ended, **facts)
        writer.act(torch.randint(4, (count,)).numpy(), np.zeros(legal.shape))
    return writer.cut()


def build(config, device, captured, with_shard):
    torch.manual_seed(0)
    settings = config.learner.model_copy(update={"cuda_graph": captured})
    config, device = config.model_copy(update={"learner": settings}), torch.device(device)
    shard = shard_for(config, PICTURES, 1024, device) if with_shard else None
    if shard:
        shard.add(segments(config, 12))
    kind = RecordedLearner if captured and device.type == "cpu" else Learner
    return kind(config, PICTURES, device, shard)


def one_update(learner, seed):
    torch.manual_seed(seed)
    if learner.shard:
        return learner.train(1)
    if (config := learner._config).network.has_memory:
        shard = shard_for(config, PICTURES, 1024, CPU, packed=True)
        shard.add(segments(config, 2))
        return learner.train_on([to_numpy(shard.sample(config.draws_per_learner))])[0]
    return learner.train_on([to_numpy(random_batch(PICTURES, BATCH))])[0]


def snapshot(learner):
    return [tensor.clone() for tensor in learner.mutable_tensors()]


def restore(learner, values):
    for tensor, value in zip(learner.mutable_tensors(), values, strict=True):
        tensor.copy_(value)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().item(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1.0, 2.0], device=x.device),
        lambda x: x + torch.arange(2),
    ],
)
def test_the_recording_refuses_what_a_graph_cannot_hold(function):
    ones = torch.ones(2)
    with pytest.raises((AssertionError, RuntimeError)):
        Recording(lambda: function(ones), [])


@pytest.mark.parametrize("agent", AGENTS)
def test_an_update_changes_no_tensor_that_the_learner_does_not_list(agent):
    learner = build(AGENTS[agent], "cpu", captured=False, with_shard=True)
    listed = storages(learner.mutable_tensors())
    changed = Recording(learner.sample_and_update, learner.mutable_tensors()).changed_storages()
    assert storages(learner.online.parameters()) <= changed <= listed
    assert storages(learner.mutable_tensors()) == listed


@on_each_device
@pytest.mark.parametrize("placement", ["learner", "actors"])
@pytest.mark.parametrize("agent", AGENTS)
def test_captured_and_eager_updates_agree_with_other_allocations_between(agent, placement, device):
    config, with_shard = AGENTS[agent], placement == "learner"
    eager, captured = (build(config, device, flag, with_shard) for flag in (False, True))
    for learner in eager, captured:
        assert one_update(learner, 0).why_eager is None
    steps = [value for name, value in captured.state()[1].items() if name.endswith(".step")]
    assert steps and all(step == 1 for step in steps), "the capture's warm-up was not undone"

    for seed in range(1, 60 if device == "cuda" else 5):
        if with_shard and seed % 2 == 0:
            fresh = segments(config, 3)
            for learner in eager, captured:
                learner.shard.add(fresh)
        # A GPU sums in no fixed order. Each pair of updates starts equal, so rounding cannot grow.
        restore(captured, before := snapshot(eager))
        if seed % 20 == 1:
            gc.collect()
        litter = [torch.full((4**n,), torch.nan, device=device) for n in range(11) for _ in "ab"]
        ours, theirs = one_update(captured, seed), one_update(eager, seed)
        assert ours[:3] == pytest.approx(theirs[:3], rel=0.02)
        assert ours.metrics == pytest.approx(theirs.metrics, rel=0.02)
        assert all(tensor.isnan().all() for tensor in litter)
        for start, expected, actual in zip(
            before, snapshot(eager), snapshot(captured), strict=True
        ):
            change, gap = ((expected - other).double().norm() for other in (start, actual))
            assert gap <= (0.1 * change + 1e-6 if device == "cuda" else 0)


@on_each_device
@pytest.mark.parametrize(
    ("config", "random"),
    [
        (AGENTS["dqn"], False),
        (AGENTS["rainbow"], True),
        (AGENTS["strong"], True),
        (configure(SMALL, head="iqn"), True),
    ],
    ids=["neither", "noise", "both", "quantiles"],
)
def test_each_replay_draws_fresh_noise_and_quantiles(config, random, device):
    learner = build(config, device, captured=True, with_shard=False)
    same_rows = take(to_numpy(random_batch(PICTURES, 1)), np.zeros(BATCH, int))
    before, losses = snapshot(learner), set()
    for _ in range(4):
        restore(learner, before)
        losses.add(learner.train_on([same_rows])[0].loss)
    assert len(losses) == (4 if random else 1)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_update_on_parts_and_masks_can_be_captured(precision):
    settings = {"games": Robot, "learner.precision": precision}
    config = configure(SMALL, settings, learner={"shift_pixels": 2}, standardize=True)
    spec = describe(config.games, config.env)
    worker = Worker(config, spec, config.games, np.random.SeedSequence(0), CPU)
    played = worker.collect(np.ones(1), 10**9, 0, None)[1]
    kinds = (Learner, RecordedLearner)
    eager, captured = (kind(config, spec, CPU, Shard(config, spec, 1024, CPU)) for kind in kinds)
    for learner in eager, captured:
        learner.shard.add(played)
        one_update(learner, 0)
    restore(captured, snapshot(eager))
    ours, theirs = ([one_update(each, seed) for seed in (1, 2)] for each in (captured, eager))
    assert ours == theirs and ours[0] != ours[1]


class OneDevice(TorchDispatchMode):
    """Refuses what a GPU would refuse, or copy from the host unseen."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
        assert len({tensor.device for tensor in tensors}) <= 1, f"{operator} mixes devices"
        if operator.overloadpacket is torch.ops.aten._fused_adamw_:  # it has no meta kernel
            return None
        return operator(*args, **(kwargs or {}))


def test_a_stray_tensor_is_caught_even_if_it_is_one_number():
    with pytest.raises(AssertionError, match="mixes devices"), OneDevice():
        torch.ones(2, device="meta") * torch.ones(())


@pytest.mark.parametrize("agent", [*AGENTS, "vectors", "parts"])
def test_no_operator_of_an_update_mixes_devices(agent, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # no meta
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    games = {"vectors": "CartPole-v1", "parts": Robot}
    config = AGENTS.get(agent) or configure(SMALL, {"games": games[agent]}, standardize=True)
    spec = describe(config.games, config.env) if agent in games else PICTURES
    meta = torch.device("meta")
    learner = Learner(config, spec, meta, shard_for(config, spec, 1024, meta))
    with OneDevice():
        errors = learner.sample_and_update()
        learner._sync_target()
    assert errors.shape == (config.draws_per_learner,)
    assert {tensor.device for tensor in learner.mutable_tensors()} == {meta}


@pytest.fixture
def prove(device, monkeypatch):
    """Gives what would run in place of `function(x)`, why, and x."""
    if device == "cpu":
        monkeypatch.setattr(proof, "Captured", Recording)

    def run(function, **options):
        x = torch.ones(1000, device=device)

        def eager():
            return function(x)

        chosen, why = proof.captured_if_right(eager, [x], **options)
        assert (x == 1).all() and (chosen is eager) == bool(why)
        return why

    return run


@on_each_device
def test_a_right_graph_is_used_unless_another_rank_objects(prove):
    def step(x):
        return x.add_(torch.randn_like(x)) * 2

    assert prove(step) is None
    assert "another learner" in prove(step, on_all_ranks=lambda truth: False)


@on_each_device
def test_a_graph_that_misses_what_python_does_is_not_used(prove):
    calls = itertools.count(1)
    assert "other results" in prove(lambda x: x.add_(2.0 ** next(calls)))


@on_each_device
def test_a_graph_that_reads_a_tensor_since_replaced_is_not_used(prove, device):
    held = {"rate": torch.zeros(1000, device=device)}

    def step(x):
        x.add_(held["rate"])
        held["rate"] = held["rate"] + 1
        return x

    assert "other results" in prove(step)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize(
    "wait", [lambda x: x.sum().item(), lambda x: torch.cuda.synchronize()], ids=["item", "sync"]
)
def test_after_a_failed_capture_the_gpu_works_on(prove, wait):
    def step(x):
        x.add_(torch.rand_like(x))
        wait(x)
        return x

    assert re.search(r"cannot be captured \(.*, at test_graph.py:\d+\)", prove(step))
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(100, device="cuda").std() > 0
    assert prove(lambda x: x.add_(torch.rand_like(x))) is None
