"""The worker on the real emulator, against ale-py's own stacking and Gymnasium's own loop."""

import gymnasium
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv

from distributed_rl.agent import exploration
from distributed_rl.agent.learner import Learner
from distributed_rl.agent.worker import Worker
from distributed_rl.envs.spec import describe, open_vector_env
from distributed_rl.replay.segments import BLANK

CPU = torch.device("cpu")


def collect(config, games, rounds, epsilon=1.0, threads=1, max_steps=10**9):
    spec = describe(config.games, config.env)
    worker = Worker(config, spec, games, np.random.SeedSequence(0), CPU, threads)
    weights = Learner(config, spec, CPU).weights()
    epsilons = np.full(len(games), epsilon)
    return [worker.collect(epsilons, max_steps, 7, weights) for _ in range(rounds)]


def slots(results, env=0):
    """Each slot of one environment: its two stacks, and its other fields."""
    for _, segments in results:
        for slot, stacks in enumerate(segments.stacks[env]):
            frames = segments.frames[env][stacks]
            frames[stacks == BLANK] = 0
            fields = (segments.action, segments.reward, segments.discount, segments.priority)
            yield frames, *(field[env, slot] for field in fields)


def test_stored_steps_replay_exactly_in_a_fresh_emulator(configure):
    config = configure(
        {"env.sticky_actions": 0, "env.max_frames": 1200, "learner.n_step": 1},
        games="space_invaders",
    )
    results = collect(config, config.games, 22)
    emulator = AtariVectorEnv(
        "space_invaders",
        1,
        max_num_frames_per_episode=1200,
        noop_max=0,
        use_fire_reset=False,
        reward_clipping=False,
    )
    moves = [move.value for move in emulator.ale.get_action_set()]
    stack, over, score, scores = emulator.reset(seed=0)[0][0], False, 0, []
    for frames, action, reward, discount, priority in slots(results):
        assert (priority == 0) == over  # the call that resets is no step
        before = stack
        (stack,), (raw,), (ended,), (cut,), _ = emulator.step(np.array([moves.index(action)]))
        if ended or cut:  # partway through a step, ale-py's pool shows an older screen
            stack[-1] = frames[1, -1, 0]
        if not over:
            assert np.array_equal(frames[:, :, 0], [before, stack])
            assert (reward, discount) == (np.sign(raw), np.float32(0.99 * (not ended)))
        score += raw
        if over := ended or cut:
            scores.append(score)
            score = 0
    assert len(scores) == 2 and min(scores) >= 5  # an invader is worth 5 or more, unclipped
    assert [e.score for report, _ in results for e in report.episodes] == scores


def test_a_lost_life_can_end_learning_but_never_the_scored_episode(configure):
    config = configure({"env.terminal_on_life_loss": True, "learner.n_step": 1}, games="breakout")
    results = collect(config, config.games, 14)
    episode = next(e for report, _ in results for e in report.episodes)
    discounts = [discount for _, _, _, discount, _ in slots(results)][: episode.steps]
    assert discounts.count(0) == 5 and discounts[-1] == 0


def test_each_game_is_played_with_its_own_moves_in_two_groups(configure):
    config = configure(games="freeway,pong")
    [(report, segments)] = collect(config, ["freeway", "freeway", "pong"], 1, threads=2)
    moves = [{0, 2, 5}, {0, 2, 5}, {0, 1, 3, 4, 11, 12}]
    assert [set(legal.nonzero()[0]) for legal in segments.legal] == moves
    assert [set(actions) for actions in segments.action] == moves
    assert (report.steps, report.weights_version) == (3 * 32, 7)


def test_the_full_action_set_of_skiing_maps_to_the_right_moves(configure):
    config = configure({"env.full_action_space": True, "env.grayscale": False}, games="skiing")
    spec = describe(config.games, config.env)
    batch = open_vector_env("skiing", config.env, spec, np.array([0]), threads=1)
    assert list(batch.legal.nonzero()[0]) == [0, 2, 3, 4, 5, 6, 7, 8, 9]
    batch.recv()
    batch.send(np.array([17]))  # would hang the emulator if it were passed on
    assert batch.recv().frame.shape == (1, *spec.frame_shape) == (1, 3, 84, 84)


def test_a_cut_off_step_bootstraps_from_its_own_last_observation(configure):
    config = configure({"learner.n_step": 1}, games="tests.toy_envs:Ring-v0")
    model = gymnasium.make("tests.toy_envs:Ring-v0").unwrapped.model
    steps = [slot for slot in slots(collect(config, config.games, 4)) if slot[-1]]
    for frames, action, reward, discount, _ in steps:
        state, raw, ended = model(frames[0].argmax(), action)
        assert (frames[1].argmax(), reward, discount == 0) == (state, np.float32(raw), ended)
    assert len(steps) > 64


def test_a_worker_stops_at_the_steps_it_was_given(configure):
    config = configure(games="CartPole-v1")
    [(report, segments)] = collect(config, config.games * 4, 1, max_steps=40)
    assert report.steps == segments.steps == 40


def test_steps_beyond_those_come_with_the_next_calls(configure):
    config = configure(games="CartPole-v1")

    def steps(results):
        return [s.reward[s.priority != 0].tolist() for _, s in results]

    whole = steps(collect(config, config.games * 4, 2))
    pieces = steps(collect(config, config.games * 4, 4, max_steps=50))
    assert pieces[0] + pieces[1] + pieces[2] == whole[0]
    assert pieces[3] == whole[1][:50]


def test_epsilon_is_the_chance_of_a_uniform_legal_action():
    q, legal = np.tile([0.0, 1.0, -np.inf, 0.5], (30_000, 1)), np.array([True, True, False, True])
    actions = exploration.epsilon_greedy(q, legal, np.full(30_000, 0.3), np.random.default_rng(0))
    assert np.bincount(actions) / 30_000 == pytest.approx([0.1, 0.8, 0, 0.1], abs=0.01)


def test_every_game_has_apex_s_whole_ladder(configure):
    ladder = np.array(exploration.ladder(configure().exploration, [["a", "b"]] * 8))
    for game in 0, 1:
        assert ladder[:, game] == pytest.approx([0.4 ** (1 + i) for i in range(8)])


def test_the_facts_of_a_segment_are_what_gymnasium_gave(configure):
    config = configure({"env.clip_rewards": True}, games="tests.toy_envs:Ring-v0")
    model = gymnasium.make("tests.toy_envs:Ring-v0").unwrapped.model
    ends = set()
    for _, segments in collect(config, config.games, 3):
        states, facts = segments.frames[0].argmax(1), {k: v[0] for k, v in segments.facts.items()}
        over = facts["terminated"] | facts["truncated"]
        assert np.array_equal(facts["first"][1:], over[:-1])
        for t in np.flatnonzero(~over[:-1]) + 1:
            state, reward, ended = model(states[t - 1], facts["previous_action"][t])
            assert (states[t], facts["terminated"][t]) == (state, ended)
            assert facts["raw_reward"][t] == np.float32(reward)
            ends.add((facts["terminated"][t], facts["truncated"][t]))
    assert {(True, False), (False, True)} <= ends
