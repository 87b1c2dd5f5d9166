import pytest
import torch
from torch.nn import functional

from distributed_rl.agent import linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def onednn_on_any_processor(monkeypatch):
    monkeypatch.setattr(linear, "PREFERS_ONEDNN", True)
    torch.manual_seed(0)


@pytest.mark.parametrize("inputs, outputs", [(96, 200), (200, 96)])
def test_the_product_and_its_gradients_are_torchs(inputs, outputs):
    shapes = [(4, 16, inputs), (outputs, inputs), (outputs,)]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    gradient = torch.randn(4, 16, outputs)
    ours, theirs = (
        [result, *torch.autograd.grad(result, tensors, gradient)]
        for result in (linear.linear(*tensors), functional.linear(*tensors))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_frozen_weight_is_packed_again_when_it_changes():
    inputs, weight = torch.randn(64, 128), torch.empty(128, 128)
    for _ in range(2):
        weight.normal_()
        ours = linear.linear(inputs, weight)
        torch.testing.assert_close(ours, inputs @ weight.T, atol=1e-4, rtol=1e-4)
