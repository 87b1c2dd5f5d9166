import numpy as np
import pytest
import torch

from distributed_rl.agent.network import QNetwork, to_arrays
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe, open_game
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder


def build(step=100, ancestors=(), always=None, **settings):
    """An untrained network whose moves hang on small changes in what it sees, or `always` one."""
    small = {"network.hidden": 32, "network.dueling": False, "wandb.mode": "disabled"}
    config = load(Config, [small, settings])
    spec = describe(config.games, config.env)
    torch.manual_seed(config.seed)
    network = QNetwork(config, spec).requires_grad_(False)
    if config.network.has_memory:
        network.head.bias.zero_()
    elif always is None:
        env = open_game(config.games[0], config.env, spec, 0)
        frames = [env.reset()] + [env.step(0)[0] for _ in range(40 * spec.atari)]
        typical = torch.from_numpy(np.array([[frames[-1]] * spec.stack]))
        network.head.bias -= network(typical, torch.ones(1, spec.actions, dtype=bool))[0]
    else:
        network.head.weight.zero_()
        network.head.bias.copy_(torch.arange(spec.actions) == always)
    weights, trained_on = to_arrays(network.state_dict()), [*ancestors, *config.games]
    return checkpoint.Checkpoint(config, spec, checkpoint.Counters(step), trained_on, weights, None)


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def make_checkpoint():
    return build


@pytest.fixture
def make_run(tmp_path):
    def make(name="run", **settings):
        saved, folder = build(**settings), RunFolder(tmp_path / name)
        folder.write_config(saved.config)
        checkpoint.write(checkpoint.path_for(folder.path, saved.counters.steps), saved)
        return folder.path

    return make
