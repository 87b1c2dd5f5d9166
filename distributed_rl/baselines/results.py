"""Turns the outcomes of many seeds into figures with intervals, ready for JSON."""

from typing import Any

import numpy as np

from distributed_rl.baselines import planning
from distributed_rl.baselines.experiment import Experiment
from distributed_rl.baselines.settings import Variant
from distributed_rl.baselines.trial import Outcome
from distributed_rl.errors import InputError
from distributed_rl.intervals import interval

Result = dict[str, Any]
FIGURES = ("online_return", "greedy_return", "optimal_return", "value_error", "start_value")


def plain(numbers: Any) -> Any:
    """Numbers as JSON can hold them: lists, and None for NaN."""
    numbers = np.asarray(numbers, float)
    return np.where(np.isfinite(numbers), numbers, np.array(None)).tolist()


def summarise(experiment: Experiment, variant: Variant, outcomes: list[Outcome]) -> Result:
    """One seed that diverged voids a figure: the rest alone would flatter it."""
    curves = np.stack([outcome.curve for outcome in outcomes])
    late = curves[0]["episode"] > variant.episodes * 9 // 10
    late_episodes = variant.episodes - variant.episodes * 9 // 10
    values = np.stack([outcome.values for outcome in outcomes])
    diverged = sum(outcome.diverged for outcome in outcomes)
    samples = {
        "online_return": curves["return_sum"][:, late].sum(axis=1) / late_episodes,
        "greedy_return": np.array([outcome.greedy_return for outcome in outcomes]),
        "value_error": curves["value_error"][:, -1],
    }
    result = _exact_figures(experiment, variant)
    for name, each in samples.items():
        mean, *ends = plain(interval(each))
        result |= {name: mean, f"{name}_interval": None if None in ends else ends}
    if (model := experiment.model) and len(experiment.shown) and not diverged:
        starts = np.bincount(model.rows, model.starts)[experiment.shown]
        result["start_value"] = plain(starts @ values.mean(axis=0))
        if not variant.algorithm.control and len(outcomes) > 1:
            scored = values[:, np.searchsorted(experiment.shown, model.rows[experiment.scored])]
            bias = scored.mean(axis=0) - experiment.true_values[False][experiment.scored]
            result["value_bias"] = plain(np.sqrt(np.mean(bias**2)))
            result["value_spread"] = plain(np.sqrt(scored.var(axis=0).mean()))
    return result | {
        "seeds": len(outcomes),
        "diverged_seeds": diverged,
        "steps": plain(curves["steps"][:, -1].mean()),
        "online_cut_off": plain(curves["cut_off"][:, late].sum(axis=1).mean() / late_episodes),
        "greedy_cut_off": plain(np.mean([outcome.greedy_cut_off for outcome in outcomes])),
        "per_seed": {name: plain(each) for name, each in samples.items()},
        "values": plain(values.mean(axis=0)),
        "first_seed": {
            "values": plain(outcomes[0].values),
            "actions": outcomes[0].actions.tolist() if variant.algorithm.control else None,
            "weights": plain(outcomes[0].weights) or None,
        },
    }


def plan(experiment: Experiment, variant: Variant) -> Result:
    """Runs one of the algorithms that need a model and no seeds."""
    model, gamma, shown = experiment.model, experiment.config.gamma, experiment.shown
    assert model
    control = variant.algorithm.control
    values, iterations = experiment.true_values[control], 1
    if variant.name == "policy_iteration":
        values, iterations = planning.policy_iteration(model, gamma)
    elif variant.name == "value_iteration":
        values, iterations = planning.value_iteration(model, gamma, planning.MAX_SWEEPS)
        if iterations == planning.MAX_SWEEPS:
            raise InputError(
                f"value_iteration did not settle in {iterations:,} sweeps; lower gamma"
            )
    policy = planning.improve(model, values, gamma) if control else experiment.state_policy(model)
    score, cut_off = planning.expected_return(model, policy, experiment.time_limit)
    error = (values - experiment.true_values[control])[experiment.scored]
    return _exact_figures(experiment, variant) | {
        "greedy_return" if control else "online_return": score,
        "greedy_cut_off" if control else "online_cut_off": cut_off,
        "value_error": plain(np.sqrt(np.mean(error**2))),
        "start_value": plain(model.starts @ values),
        "iterations": iterations,
        "values": plain(values[shown]),
        "action_values": plain(model.backup(values, gamma)[shown]),
        "first_seed": {
            "values": plain(values[shown]),
            "actions": policy.argmax(axis=1)[shown].tolist() if control else None,
        },
    }


def _exact_figures(experiment: Experiment, variant: Variant) -> Result:
    result: Result = dict.fromkeys(FIGURES) | {"diverged_seeds": 0}
    if model := experiment.model:
        truth = experiment.true_values[variant.algorithm.control]
        result["optimal_return"] = plain(experiment.optimal_return)
        result["true_start_value"] = plain(model.starts @ truth)
        result["true_values"] = plain(truth[experiment.shown])
    return result


def history(label: str, outcomes: list[Outcome]) -> list[Result]:
    """Rows for metrics.jsonl, up to where a seed diverged."""
    curves = np.stack([outcome.curve for outcome in outcomes])
    episodes = curves[0]["episode"]
    mean, low, high = interval(curves["return_sum"] / np.diff(episodes, prepend=0))
    columns = {
        "episode": episodes,
        "global_step": curves["steps"].mean(axis=0),
        "charts/episodic_return": mean,
        "charts/episodic_return_low": low,
        "charts/episodic_return_high": high,
        "charts/value_error": curves["value_error"].mean(axis=0),
    }
    return [
        {"algorithm": label}
        | {key: each[point].item() for key, each in columns.items() if np.isfinite(each[point])}
        for point in np.flatnonzero(np.isfinite(columns["global_step"]))
    ]
