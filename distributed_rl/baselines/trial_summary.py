"""Turns the results of many seeds into figures with intervals, ready for JSON."""

from typing import Any

import numpy as np

from distributed_rl.baselines import planning
from distributed_rl.baselines.baseline_config import Variant
from distributed_rl.baselines.trial import TrialResult, early_episodes
from distributed_rl.baselines.trial_setup import ExactSolution, TrialSetup
from distributed_rl.errors import InputError
from distributed_rl.intervals import interval

Result = dict[str, Any]
FIGURES = ("online_return", "greedy_return", "optimal_return", "value_error", "start_value")


def plain(numbers: Any) -> Any:
    """Numbers as JSON can hold them: lists, and None for NaN."""
    numbers = np.asarray(numbers, float)
    return np.where(np.isfinite(numbers), numbers, np.array(None)).tolist()


def summarise(setup: TrialSetup, variant: Variant, trials: list[TrialResult]) -> Result:
    """One seed that diverged voids a figure: the rest alone would flatter it."""
    curves = np.stack([trial.curve for trial in trials])
    early = early_episodes(variant.episodes)
    late_episodes = variant.episodes - early
    late = curves[0]["episode"] > early
    values = np.stack([trial.values for trial in trials])
    diverged = sum(trial.diverged for trial in trials)
    samples = {
        "online_return": curves["return_sum"][:, late].sum(axis=1) / late_episodes,
        "greedy_return": np.array([trial.greedy_return for trial in trials]),
        "value_error": curves["value_error"][:, -1],
    }
    result = _exact_figures(setup, variant)
    for name, each in samples.items():
        mean, *ends = plain(interval(each))
        result[name] = mean
        result[f"{name}_interval"] = None if None in ends else ends
    if setup.exact and len(setup.shown) and not diverged:
        model = setup.exact.model
        starts = np.bincount(model.rows, model.starts)[setup.shown]
        result["start_value"] = plain(starts @ values.mean(axis=0))
        if not variant.algorithm.control and len(trials) > 1:
            result |= _bias_and_spread(setup.exact, setup.shown, values)
    return result | {
        "seeds": len(trials),
        "diverged_seeds": diverged,
        "steps": plain(curves["steps"][:, -1].mean()),
        "online_cut_off": plain(curves["cut_off"][:, late].sum(axis=1).mean() / late_episodes),
        "greedy_cut_off": plain(np.mean([trial.greedy_cut_off for trial in trials])),
        "per_seed": {name: plain(each) for name, each in samples.items()},
        "values": plain(values.mean(axis=0)),
        "first_seed": {
            "values": plain(trials[0].values),
            "actions": trials[0].actions.tolist() if variant.algorithm.control else None,
            "weights": plain(trials[0].weights) or None,
        },
    }


def _bias_and_spread(exact: ExactSolution, shown: np.ndarray, values: np.ndarray) -> Result:
    """Splits the error of predicted `values`, [seeds, shown states], in two."""
    scored = values[:, np.searchsorted(shown, exact.model.rows[exact.scored])]
    bias = scored.mean(axis=0) - exact.true_values[False][exact.scored]
    return {
        "value_bias": plain(np.sqrt(np.mean(bias**2))),
        "value_spread": plain(np.sqrt(scored.var(axis=0).mean())),
    }


def plan(setup: TrialSetup, variant: Variant) -> Result:
    """Runs one of the algorithms that need a model and no seeds."""
    assert setup.exact
    model = setup.exact.model
    gamma = setup.config.gamma
    shown = setup.shown
    control = variant.algorithm.control
    true_values = setup.exact.true_values[control]
    values = true_values  # all that policy_evaluation does has been done
    iterations = 1
    if variant.name == "policy_iteration":
        values, iterations = planning.policy_iteration(model, gamma)
    elif variant.name == "value_iteration":
        values, iterations = planning.value_iteration(model, gamma, planning.MAX_SWEEPS)
        if iterations == planning.MAX_SWEEPS:
            raise InputError(
                f"value_iteration did not settle in {iterations:,} sweeps; lower gamma"
            )
    policy = planning.improve(model, values, gamma) if control else model.by_state(setup.policy)
    score, cut_off = planning.expected_return(model, policy, setup.time_limit)
    error = (values - true_values)[setup.exact.scored]
    return _exact_figures(setup, variant) | {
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


def _exact_figures(setup: TrialSetup, variant: Variant) -> Result:
    result: Result = dict.fromkeys(FIGURES) | {"diverged_seeds": 0}
    if setup.exact:
        true_values = setup.exact.true_values[variant.algorithm.control]
        result["optimal_return"] = plain(setup.exact.optimal_return)
        result["true_start_value"] = plain(setup.exact.model.starts @ true_values)
        result["true_values"] = plain(true_values[setup.shown])
    return result


def history(label: str, trials: list[TrialResult]) -> list[Result]:
    """Rows for metrics.jsonl, up to where a seed diverged."""
    curves = np.stack([trial.curve for trial in trials])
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
    rows = []
    for point in np.flatnonzero(np.isfinite(columns["global_step"])):
        row: Result = {"algorithm": label}
        for key, column in columns.items():
            if np.isfinite(column[point]):
                row[key] = column[point].item()
        rows.append(row)
    return rows
