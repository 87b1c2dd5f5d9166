"""Real Ray tasks."""

import logging

import gymnasium
import pytest

from distributed_rl.baselines import trial_tasks
from distributed_rl.errors import InputError
from tests.baselines.toy_envs import Endless

pytestmark = pytest.mark.usefixtures("local_ray")


@pytest.mark.parametrize(
    "settings",
    [{"env": "FrozenLake-v1"}, {"env": "CartPole-v1", "features": "fourier", "fourier_order": 1}],
)
def test_results_do_not_depend_on_how_the_work_is_spread(figures, monkeypatch, settings):
    def run(**more):
        return figures(
            "double_q_learning,mc_control,lspi", episodes=20, seeds=3, **settings, **more
        )

    here = run()
    assert run(ray="always") == here
    monkeypatch.setattr(trial_tasks, "TASKS_PER_CPU", 1)
    assert run(ray="always") == here
    assert run(seed=1) != here


def test_work_that_moves_to_ray_midway_gives_the_same_results(figures, monkeypatch):
    here, moved = figures("sarsa", seeds=9), []
    run, on_ray, calls = trial_tasks.Trial.run, trial_tasks._run_on_ray, iter(range(100))
    monkeypatch.setattr(
        trial_tasks.Trial, "run", lambda self, deadline: run(self, 1e99 * (next(calls) < 5))
    )
    monkeypatch.setattr(
        trial_tasks, "_run_on_ray", lambda *given: moved.append(given[1]) or on_ray(*given)
    )
    assert figures("sarsa", seeds=9, ray="auto") == here
    assert [seed for _, seed in moved[0]] == [4, 5, 6, 7, 8]


def test_a_thousand_seeds_make_a_few_tasks(figures, caplog, monkeypatch):
    monkeypatch.setattr(trial_tasks.logger, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, trial_tasks.logger.name):
        result = figures("q_learning", seeds=1000, episodes=20, ray="always")["q_learning"]
    runs, batches, cpus = caplog.records[0].args
    assert runs == 1000 and batches <= 4 * cpus
    assert len(set(result["per_seed"]["value_error"])) > 990


def test_tasks_find_a_users_module_and_never_import_torch(figures):
    result = figures("td0", env="tests.baselines.toy_envs:TorchDetector-v0", ray="always")
    assert result["td0"]["online_return"] == 0


def test_tasks_find_an_environment_that_a_script_registered(figures):
    gymnasium.register("InScript-v0", lambda: Endless(reward=2), max_episode_steps=5)
    assert figures("td0", env="InScript-v0", episodes=5, ray="always")["td0"]["online_return"] == 10


def test_a_mistake_found_in_a_task_is_still_one_line(figures):
    with pytest.raises(InputError, match=r"^the observation \(7,\) is outside observation_space$"):
        figures("td0", env="Endless-v0", env_kwargs='{"shows": 7}', ray="always")
