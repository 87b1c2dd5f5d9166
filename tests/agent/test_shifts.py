import itertools

import pytest
import torch

from distributed_rl.agent.shifts import shifted


@pytest.mark.parametrize("is_cpu", [True, False], ids=["cpu", "as-on-a-gpu"])
def test_a_batch_moves_as_one_by_every_offset_up_to_the_limit(is_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    torch.manual_seed(0)
    pictures, seen = torch.randint(256, (3, 2, 1, 12, 9), dtype=torch.uint8), set()
    offsets = set(itertools.product(range(-2, 3), repeat=2))
    for _ in range(500):
        inner = shifted(pictures, 2)[..., 3:-3, 2:-2]
        (found,) = [
            (y, x)
            for y, x in offsets
            if torch.equal(inner, pictures[..., 3 + y : 9 + y, 2 + x : 7 + x])
        ]
        seen.add(found)
    assert seen == offsets
