import pytest

from distributed_rl.baselines.baseline import measure
from distributed_rl.baselines.baseline_config import load_baseline_config
from distributed_rl.baselines.trial import Trial
from distributed_rl.baselines.trial_setup import make_setup
from tests.baselines import toy_envs  # noqa: F401  (registers them)


@pytest.fixture
def trial_setup():
    return lambda *names, **settings: make_setup(
        load_baseline_config([*names, {"ray": "never"} | settings])
    )


@pytest.fixture
def figures(trial_setup):
    """Each variant's results, with no run folder."""
    return lambda *names, **settings: measure(trial_setup(*names, **settings))[0]


@pytest.fixture
def trial(trial_setup):
    """The first seed of one algorithm, not yet run."""

    def make(name, **settings):
        made = trial_setup(name, **settings)
        return Trial(made, made.variants[0], 0)

    return make
