import pytest

from distributed_rl.baselines.baseline import measure
from distributed_rl.baselines.experiment import Experiment
from distributed_rl.baselines.settings import resolve
from distributed_rl.baselines.trial import Trial
from tests.baselines import toy_envs  # noqa: F401  (registers them)


@pytest.fixture
def experiment():
    return lambda *names, **settings: Experiment(resolve([*names, {"ray": "never"} | settings]))


@pytest.fixture
def figures(experiment):
    """Each variant's results, with no run folder."""
    return lambda *names, **settings: measure(experiment(*names, **settings))[0]


@pytest.fixture
def trial(experiment):
    """The first seed of one algorithm, not yet run."""

    def make(name, **settings):
        made = experiment(name, **settings)
        return Trial(made, made.variants[0], 0)

    return make
