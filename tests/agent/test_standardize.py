import numpy as np
import pytest
import torch

from distributed_rl.agent.layers import Standardize
from distributed_rl.agent.learner import Learner
from distributed_rl.replay.batch import to_numpy
from tests.agent.examples import CPU, VECTORS, configure, random_batch


def test_it_has_the_mean_and_variance_of_all_that_it_learned_from():
    rng = np.random.default_rng(0)
    data = rng.normal([1000, 0, 0], [3, 1e-3, 1], (20, 16, 3)) + np.arange(20)[:, None, None] / 1e3
    data[..., 2] = rng.random((20, 16)) < 0.1
    layer = Standardize(3)
    for batch in torch.tensor(data, dtype=torch.float32):
        layer(batch)
    with torch.no_grad():
        layer(torch.full((4, 3), 7.0))
    rows = data.reshape(-1, 3)
    outputs = layer.eval()(torch.tensor(rows, dtype=torch.float32)).numpy()
    expected = (rows - rows.mean(0)) / rows.std(0)
    np.testing.assert_allclose(outputs[:, :2], expected[:, :2], atol=1e-3)
    assert np.array_equal(outputs[:, 2], rows[:, 2])


def test_learning_does_not_depend_on_the_units_of_an_observation():
    settings = {"learner": {"batch_size": 16, "precision": "float32", "target_period_updates": 1}}
    config = configure(settings, hidden=16, standardize=True)

    def last_q(scale, shift):
        torch.manual_seed(0)
        learner = Learner(config, VECTORS, CPU)
        learner.online.zero_head(), learner.target.zero_head()  # the first target has seen nothing
        for _ in range(10):
            batch = random_batch(VECTORS, 16)
            batch = batch._replace(
                observation=batch.observation * scale + shift,
                next_observation=batch.next_observation * scale + shift,
            )
            report, _ = learner.train_on([to_numpy(batch)])
        return report.q

    assert last_q(1000, 500) == pytest.approx(last_q(0.01, 0), rel=1e-2)


def test_constants_and_large_offsets_give_no_nan():
    torch.manual_seed(0)
    centres, spreads = 10 ** (6 * torch.rand(300) - 1), torch.arange(300) % 2
    layer = Standardize(300)
    for _ in range(3):
        outputs = layer(centres + spreads * torch.randn(256, 300))
        assert (outputs[:, ::2] == 0).all() and (outputs[:, 1::2].std(0) - 1).abs().max() < 0.25


@pytest.mark.parametrize("outlier", [1e4, 1e30])
def test_one_wild_reading_does_not_flatten_its_feature(outlier):
    torch.manual_seed(0)
    layer, batches = Standardize(1), torch.randn(200, 256, 1)
    batches[5, 0] = outlier
    outputs = [layer(batch) for batch in batches]
    assert 0.8 < outputs[-1].std() < 1.2
