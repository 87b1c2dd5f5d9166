"""The update rules and the one loop that applies them, compiled by numba.

A state is known here only as a *row* of a bank of sparse feature vectors, so one rule serves
tables and linear features alike. The rules and the loop share a file because numba's cache
notices changes only to the file of the function that it holds.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable

from distributed_rl.baselines.algorithms import Target

# Nothing here allocates. Without `_nrt=False`, counting references to arrays takes most of a step.
_OPTIONS: dict[str, Any] = {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True}
inlined = numba.njit(error_model="numpy", **_OPTIONS)

# What `play` asks of its caller, besides an action (0 or more) to take.
RESET = -1
FIT = -2
PAUSE = -3
PAUSE_PERIOD_STEPS = 1 << 18
# Slots of the array in which the result of a reset or an action is left.
ROW, REWARD, TERMINATED, TRUNCATED = range(4)

STEP = np.dtype(
    [(name, np.int64) for name in ("row", "column", "next_row")]
    + [(name, np.float64) for name in ("reward", "discount", "ratio", "return")]
)
POINT = np.dtype(
    [("episode", np.int64)]
    + [(name, np.float64) for name in ("steps", "return_sum", "cut_off", "value_error")]
)


class TransitionTable(NamedTuple):
    """Outcomes of (s, a) lie at `offsets[s * actions + a]` on; the last group holds the starts."""

    offsets: np.ndarray
    cumulative: np.ndarray
    successors: np.ndarray
    rewards: np.ndarray
    ends: np.ndarray
    rows: np.ndarray  # [states], the observation that each shows


class UpdateRule(NamedTuple):
    target: int
    control: bool
    first_visit: bool
    incremental: bool  # false when least squares does the learning, or nothing does
    replays: int  # updates drawn from the log for each step played; 0 learns from the step itself
    gamma: float
    alpha: float
    alpha_decay: float
    epsilon: float
    epsilon_decay: float
    max_episode_steps: int


class LinearAgent(NamedTuple):
    indices: np.ndarray  # [rows, active], which features a row has
    amounts: np.ndarray  # [rows, active], and how much of each
    weights: np.ndarray  # [features, columns]: 1 column for v, 1 an action for q, 2 for double
    visits: np.ndarray  # [features, columns]
    policy: np.ndarray  # [rows or 1, actions], whose v prediction estimates
    behaviour: np.ndarray  # the same shape, what prediction plays
    log: np.ndarray  # [capacity] of STEP, a ring
    last_seen: np.ndarray  # [rows, columns], the episode in which a pair last had its first visit
    scratch: np.ndarray  # [actions]


class TrueValues(NamedTuple):
    """The exact value of each of these rows. Both are empty without a model."""

    rows: np.ndarray
    values: np.ndarray


@inlined
def estimate(agent: LinearAgent, row: int, column: int) -> float:
    """x(s)ᵀw."""
    total = 0.0
    for k in range(agent.indices.shape[1]):
        total += agent.amounts[row, k] * agent.weights[agent.indices[row, k], column]
    return total


@inlined
def update_weights(
    agent: LinearAgent, rule: UpdateRule, row: int, column: int, error: float
) -> None:
    """w ← w + α / Nᵖ · error · x(s), where N counts each weight's own updates."""
    for k in range(agent.indices.shape[1]):
        index = agent.indices[row, k]
        amount = agent.amounts[row, k]
        step_size = rule.alpha
        if rule.alpha_decay > 0 and amount != 0:
            agent.visits[index, column] += 1
            step_size /= agent.visits[index, column] ** rule.alpha_decay
        agent.weights[index, column] += step_size * error * amount


@inlined
def fill_action_values(agent: LinearAgent, row: int, first: int, last: int) -> float:
    """Put the mean q(s, ·) of the tables from column `first` to `last` in scratch; give its max."""
    actions = len(agent.scratch)
    best = -np.inf
    for action in range(actions):
        value = estimate(agent, row, first + action)
        if last - first > actions:
            value = (value + estimate(agent, row, first + actions + action)) / 2
        agent.scratch[action] = value
        best = max(best, value)
    return best


@inlined
def break_tie(values: np.ndarray, best: float, rng: np.random.Generator) -> int:
    """One of the places that hold `best`, each as likely as the next."""
    ties = 0
    for value in values:
        if value == best:
            ties += 1
    skip = int(rng.random() * ties) if ties > 1 else 0
    for place in range(len(values)):
        if values[place] == best:
            skip -= 1
        if skip < 0:
            return place
    return 0


@inlined
def choose_action(
    agent: LinearAgent, rule: UpdateRule, row: int, epsilon: float, rng: np.random.Generator
) -> int:
    """ε-greedy in control; a draw from the behaviour policy in prediction."""
    actions = len(agent.scratch)
    draw = rng.random()
    if not rule.control:
        for action in range(actions - 1):
            draw -= agent.behaviour[min(row, len(agent.behaviour) - 1), action]
            if draw < 0:
                return action
        return actions - 1
    if draw < epsilon:
        return int(rng.random() * actions)
    best = fill_action_values(agent, row, 0, agent.weights.shape[1])
    return break_tie(agent.scratch, best, rng)


@inlined
def learn(
    agent: LinearAgent,
    rule: UpdateRule,
    slot: int,
    next_action: int,
    epsilon: float,
    rng: np.random.Generator,
) -> float:
    """Move the estimate for a logged step towards its target. Returns the old estimate's size."""
    step = agent.log[slot]
    actions = len(agent.scratch)
    # The first column of the table to update. Double Q-learning picks one of two at random.
    own = actions if rule.target == Target.DOUBLE and rng.random() < 0.5 else 0
    if rule.target == Target.RETURN:
        target = step["return"]
    else:
        if rule.target == Target.SAMPLED:
            next_value = estimate(agent, step["next_row"], next_action if rule.control else 0)
        else:
            next_value = fill_action_values(agent, step["next_row"], own, own + actions)
        if rule.target == Target.EXPECTED:
            next_value *= 1 - epsilon
            for value in agent.scratch:
                next_value += epsilon / actions * value
        elif rule.target == Target.DOUBLE:
            greedy_action = break_tie(agent.scratch, next_value, rng)
            next_value = estimate(agent, step["next_row"], actions - own + greedy_action)
        target = step["reward"] + step["discount"] * next_value
    column = own + step["column"]
    old = estimate(agent, step["row"], column)
    update_weights(agent, rule, step["row"], column, step["ratio"] * (target - old))
    return abs(old)


@inlined
def record(
    agent: LinearAgent, rule: UpdateRule, slot: int, row: int, action: int, result: np.ndarray
) -> None:
    """Log a step. Only a true end zeroes the discount: a time limit does not."""
    step = agent.log[slot]
    step["row"] = row
    step["next_row"] = int(result[ROW])
    step["reward"] = result[REWARD]
    step["discount"] = 0.0 if result[TERMINATED] else rule.gamma
    if rule.control:
        step["column"] = action
        step["ratio"] = 1.0
    else:
        row = min(row, len(agent.policy) - 1)
        step["column"] = 0
        step["ratio"] = agent.policy[row, action] / agent.behaviour[row, action]


@inlined
def fill_returns(
    agent: LinearAgent, rule: UpdateRule, first: int, stop: int, episode: int, tail: int
) -> None:
    """G ← r + γG, backwards. An episode that was cut off starts from the estimate at the cut."""
    capacity = len(agent.log)
    return_ = estimate(agent, agent.log[(stop - 1) % capacity]["next_row"], tail)
    for time in range(stop - 1, first - 1, -1):
        step = agent.log[time % capacity]
        return_ = step["reward"] + step["discount"] * return_
        step["return"] = return_
    if rule.first_visit:
        for time in range(first, stop):
            step = agent.log[time % capacity]
            if agent.last_seen[step["row"], step["column"]] == episode:
                step["ratio"] = 0.0
            agent.last_seen[step["row"], step["column"]] = episode


@inlined
def learn_from_log(
    agent: LinearAgent,
    rule: UpdateRule,
    first: int,
    stop: int,
    next_action: int,
    epsilon: float,
    rng: np.random.Generator,
) -> float:
    """Learn from steps `first` to `stop`, or from draws instead. Gives the largest estimate."""
    capacity = len(agent.log)
    largest = 0.0
    for time in range(first, stop):
        for _ in range(max(rule.replays, 1)):
            slot = int(rng.random() * min(stop, capacity)) if rule.replays else time % capacity
            if agent.log[slot]["ratio"] > 0:
                largest = max(largest, learn(agent, rule, slot, next_action, epsilon, rng))
    return largest


@inlined
def simulate(
    table: TransitionTable, group: int, result: np.ndarray, rng: np.random.Generator
) -> int:
    """Draw one outcome of a group into `result`, and return the state that it leads to."""
    low = table.offsets[group]
    high = table.offsets[group + 1] - 1
    draw = rng.random() if low < high else 0.0
    while low < high:
        middle = (low + high) >> 1
        if table.cumulative[middle] > draw:
            high = middle
        else:
            low = middle + 1
    state: int = table.successors[low]
    result[ROW] = table.rows[state]
    result[REWARD] = table.rewards[low]
    result[TERMINATED] = table.ends[low]
    return state


@inlined
def value_error(agent: LinearAgent, rule: UpdateRule, true_values: TrueValues) -> float:
    """The root mean square, over states, of v − v_π or of max q − v*; NaN if unknown."""
    total = 0.0
    for k in range(len(true_values.rows)):
        row = true_values.rows[k]
        if rule.control:
            value = fill_action_values(agent, row, 0, agent.weights.shape[1])
        else:
            value = estimate(agent, row, 0)
        total += (value - true_values.values[k]) ** 2
    return np.sqrt(total / len(true_values.rows))


@register_jitable
def divergence_bound(rule: UpdateRule, start_size: float, largest_reward: float) -> float:
    """A hundred times the largest value that the first weights and the rewards could explain."""
    horizon = 1 / (1 - rule.gamma) if rule.gamma < 1 else max(rule.max_episode_steps, 1e4)
    return 100 * (start_size + largest_reward * horizon)


@numba.njit(cache=True, error_model="numpy")
def play(
    agent: LinearAgent,
    rule: UpdateRule,
    table: TransitionTable,
    true_values: TrueValues,
    curve: np.ndarray,
    result: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[int]:
    """Play and learn up to each point of `curve`, and fill it in. Stops early on divergence.

    With an empty table it yields RESET and each action for its caller to carry out and answer in
    `result`. It yields FIT before each point, and PAUSE now and then, so that Ctrl-C is heard.
    """
    live = len(table.rows) == 0
    actions = len(agent.scratch)
    monte_carlo = rule.target == Target.RETURN
    on_policy = rule.control and (monte_carlo or rule.target == Target.SAMPLED)
    start_size = 1.0
    for weight in agent.weights.flat:
        start_size = max(start_size, abs(weight) * agent.indices.shape[1])
    steps = episode = state = 0
    largest_reward = largest_estimate = 0.0
    for point in range(len(curve)):
        return_sum = cut_off = 0.0
        while episode < curve[point]["episode"]:
            episode += 1
            epsilon = rule.epsilon / episode**rule.epsilon_decay
            if live:
                yield RESET
            else:
                state = simulate(table, len(table.offsets) - 2, result, rng)
            first = steps
            action = -1  # none is chosen yet
            over = False
            while not over:
                row = int(result[ROW])
                if action < 0:
                    action = choose_action(agent, rule, row, epsilon, rng)
                if live:
                    yield action
                else:
                    state = simulate(table, state * actions + action, result, rng)
                record(agent, rule, steps % len(agent.log), row, action, result)
                steps += 1
                return_sum += result[REWARD]
                largest_reward = max(largest_reward, abs(result[REWARD]))
                at_time_limit = steps - first == rule.max_episode_steps
                over = result[TERMINATED] > 0 or result[TRUNCATED] > 0 or at_time_limit
                # SARSA commits to its next action before it learns; the others choose_action after.
                action = -1
                if on_policy:
                    action = choose_action(agent, rule, int(result[ROW]), epsilon, rng)
                if monte_carlo and over:
                    fill_returns(agent, rule, first, steps, episode, max(action, 0))
                if rule.incremental and (over or not monte_carlo):
                    since = first if monte_carlo else steps - 1
                    largest_estimate = learn_from_log(
                        agent, rule, since, steps, action, epsilon, rng
                    )
                if not largest_estimate <= divergence_bound(rule, start_size, largest_reward):
                    return
                if steps % PAUSE_PERIOD_STEPS == 0:
                    yield PAUSE
            if not result[TERMINATED]:
                cut_off += 1
        curve[point]["steps"] = steps
        curve[point]["cut_off"] = cut_off
        curve[point]["return_sum"] = return_sum
        yield FIT
        curve[point]["value_error"] = value_error(agent, rule, true_values)
