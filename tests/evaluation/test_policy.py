import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from distributed_rl import InputError, load_policy
from distributed_rl.evaluation.policy import Greedy

PICTURES = np.random.default_rng(0).integers(256, size=(16, 4, 84, 84), dtype=np.uint8)


class Odd(gymnasium.Env):
    observation_space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1, (2,)))
    action_space = spaces.Discrete(3, start=-1)


gymnasium.register("Odd-v0", Odd)


def test_actions_are_numbered_as_each_game_numbers_them(make_run):
    left = 4  # of the 18 joystick moves
    policy = load_policy(make_run(games="pong,seaquest", always=left))
    assert policy(PICTURES[0], game="pong") == 3
    assert policy(PICTURES[:2], game="seaquest").tolist() == [4, 4]
    assert policy.q_values(PICTURES[0], game="pong").tolist() == [0, 0, 0, 1, 0, 0]
    with pytest.raises(InputError, match="several games"):
        policy(PICTURES[0])


def test_dictionaries_and_actions_that_start_below_zero(make_run):
    policy = load_policy(make_run(games="Odd-v0", always=0))
    assert policy(Odd.observation_space.sample()) == -1
    batch = gymnasium.vector.utils.batch_space(Odd.observation_space, 2).sample()
    assert policy(batch).tolist() == [-1, -1]
    assert pickle.loads(pickle.dumps(policy))(batch).tolist() == [-1, -1]


def test_a_wrong_observation_is_refused(make_run):
    policy = load_policy(make_run())
    for wrong in PICTURES[0, 0], PICTURES[0] / 255, 3:
        with pytest.raises(InputError, match=r"uint8 observation of shape \(4, 84, 84\)"):
            policy(wrong)


def test_near_ties_fall_the_same_way_in_any_batch(make_checkpoint):
    saved = make_checkpoint(**{"network.hidden": 512})
    weight = saved.network["head.weight"]
    weight[:] = weight[0] + 1e-8 * np.random.default_rng(0).normal(size=weight.shape)
    saved.network["head.bias"][:] = 0
    greedy, pictures, legal = Greedy(saved), PICTURES[:, :, None], np.ones((16, 18), bool)
    alone = [greedy(picture[None], legal[:1]).argmax() for picture in pictures]
    assert greedy(pictures, legal).argmax(1).tolist() == alone


def test_a_checkpoint_from_a_gpu_cluster_plays_without_ray(make_run):
    cluster = {"learner.device": "cuda", "learner.count": 8, "learner.precision": "bfloat16"}
    run = make_run(games="CartPole-v1", always=1, address="auto", **cluster)
    code = (
        "import sys, distributed_rl; policy = distributed_rl.load_policy(sys.argv[1]);"
        "print(policy([0, 0, 0, 0]), 'ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, run], text=True) == "1 False\n"
