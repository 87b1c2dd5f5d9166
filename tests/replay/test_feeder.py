import numpy as np
import pytest
import torch
from scipy import stats

from distributed_rl.envs.spec import Spec
from distributed_rl.replay.batch import take, to_numpy
from distributed_rl.replay.feeder import Feeder
from distributed_rl.replay.packing import PackedRows, pack
from tests.agent.examples import CPU, on_each_device, random_batch

SPEC = Spec((1, 84, 84), stack=4, actions=5, atari=True)


def drawn(sizes, spec=SPEC):
    """All the rows, and the same as packed parts."""
    whole = to_numpy(random_batch(spec, sum(sizes)))
    whole.observation[::2] //= 128  # noise alone would be stored raw
    ends = np.cumsum(sizes)
    parts = [take(whole, slice(end - size, end)) for end, size in zip(ends, sizes, strict=True)]
    return whole, [
        part._replace(
            observation=PackedRows.of(pack(part.observation, spec), spec),
            next_observation=PackedRows.of(pack(part.next_observation, spec), spec),
        )
        for part in parts
    ]


@on_each_device
@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("sizes", [[50], [1, 299, 100], [37, 13]])
def test_each_row_arrives_once_and_whole(sizes, ahead, device):
    torch.manual_seed(0)
    whole, parts = drawn(sizes)
    batches, sources = Feeder(50, torch.device(device), ahead).deal(parts)
    keys = []
    for batch in batches:
        assert {(len(field), field.device.type) for field in batch} == {(50, device)}
        batch = to_numpy(batch)
        for ours, truth in zip(batch, take(whole, batch.key), strict=True):
            assert np.array_equal(ours, truth)
        keys += batch.key.tolist()
    for index, part in enumerate(parts):
        assert np.array_equal(np.array(keys)[sources == index], part.key)


def test_a_batch_is_a_fair_draw_of_all_the_parts():
    torch.manual_seed(0)
    _, parts = drawn([6, 18], Spec((1, 8, 8), stack=1, actions=2, atari=True))
    feeder = Feeder(4, CPU)
    from_first = [np.sum(feeder.deal(parts)[1][:4] == 0) for _ in range(1000)]
    expected = 1000 * stats.hypergeom(24, 6, 4).pmf(range(5))
    assert stats.chisquare(np.bincount(from_first, minlength=5), expected).pvalue > 0.01
