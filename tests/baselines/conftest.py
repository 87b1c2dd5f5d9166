import pytest

from distributed_rl.baselines.baseline import measure
from distributed_rl.baselines.baseline_config import load_baseline_config
from distributed_rl.baselines.trial import Trial
from distributed_rl.baselines.trial_setup import make_setup
from distributed_rl.runs.folder import RunFolder
from tests.baselines import toy_envs  # noqa: F401  (registers them)


@pytest.fixture
def trial_setup():
    return lambda *names, **settings: make_setup(
        load_baseline_config([*names, {"ray": "never"} | settings])
    )


@pytest.fixture
def figures(trial_setup, tmp_path_factory):
    """Each variant's results."""

    def figures_of(*names, **settings):
        folder = RunFolder(tmp_path_factory.mktemp("baseline"))
        return measure(trial_setup(*names, **settings), folder)[0]

    return figures_of


@pytest.fixture
def trial(trial_setup):
    """The first seed of one algorithm, not yet run."""

    def make(name, **settings):
        made = trial_setup(name, **settings)
        return Trial(made, made.variants[0], 0)

    return make
