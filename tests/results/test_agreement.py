"""For random mixes of runs, every output equals a naive computation from the episodes."""

import collections
import csv
import itertools
import json
import re

import numpy as np
import pytest
import scipy.stats

from distributed_rl import report
from distributed_rl.cli.main import main
from tests.made_up import Page, scored_run

HUMAN = {"pong": (-20.7, 14.6), "boxing": (0.1, 12.1), "qbert": (163.9, 13455.0)}
UNRATED, UNSEEN = "freeway:mode=1", "qbert"
EPISODES = 3
TRACKED = (2,)  # the real client takes seconds for each experiment


def make_sweep(folder, rng):
    """Returns each run's last episodes, by column, by game and whether it is held out, by run."""
    truth = collections.defaultdict(lambda: collections.defaultdict(dict))
    has_unseen = rng.random() < 0.5
    for n_step in rng.choice([1, 3, 5], rng.integers(2, 4), replace=False).tolist():
        own = ["pong", "boxing", UNRATED] if has_unseen else [*HUMAN, UNRATED]
        own = rng.choice(own, rng.integers(2, 4), replace=False).tolist()
        seeds, step = int(rng.integers(1, 5)), int(rng.choice([100, 200]))
        is_short = rng.random() < 0.3  # then one more seed stopped early
        for game, seed in itertools.product(own, range(seeds + is_short)):
            if seed == 1 and game == own[0] and rng.random() < 0.3:
                continue  # this run failed
            run, last = folder / f"{n_step},{game},{seed}", 50 if seed == seeds else step
            settings = {"games": game, "held_out": [UNSEEN] if has_unseen else [], "seed": seed}
            settings |= {"learner.n_step": n_step, "workers.count": int(rng.integers(1, 9))}
            for at in 10, last:
                played = [game, *settings["held_out"]]
                returns = {each: rng.integers(-20, 40, EPISODES).tolist() for each in played}
                scored_run(run, returns, at, total_steps=10**5 + seed, **settings)
            for each, episodes in returns.items():
                truth[n_step, last][each, each != game][run] = episodes
    steps = collections.Counter(n_step for n_step, _ in truth)
    return has_unseen, {
        f"learner.n_step={n_step}" + (f", step {step}" if steps[n_step] > 1 else ""): games
        for (n_step, step), games in truth.items()
    }


def naive_game(runs):
    means = [np.mean(episodes) for episodes in runs.values()]
    sample = means if len(means) > 1 else next(iter(runs.values()))
    has_spread = len(set(sample)) > 1
    ends = scipy.stats.ttest_1samp(sample, 0).confidence_interval() if has_spread else []
    return [np.mean(means), *ends]


def naive_aggregate(games, held_out):
    by_game = [
        [(np.mean(each) - HUMAN[game][0]) / np.ptp(HUMAN[game]) for each in runs.values()]
        for (game, kind), runs in games.items()
        if kind == held_out and game in HUMAN
    ]
    pooled, means = np.concatenate(by_game), [np.mean(each) for each in by_game]
    gap = np.mean([max(0, 1 - score) for score in pooled])
    return [scipy.stats.trim_mean(pooled, 0.25), np.median(means), np.mean(means), gap]


def naive_improvement(ours, theirs, held_out):
    shares = []
    for key in ours.keys() & theirs.keys():
        x, y = ([np.mean(each) for each in side[key].values()] for side in (ours, theirs))
        if key[1] == held_out:
            shares.append(scipy.stats.mannwhitneyu(x, y).statistic / len(x) / len(y))
    return np.mean(shares)


def assert_shows(cell, numbers):
    """The cell starts with these numbers, each right to its last digit."""
    shown = re.findall(r"-?\d[\d,]*\.?\d*", cell.replace("−", "-"))
    for text, number in zip(shown[: len(numbers)], numbers, strict=True):
        decimals = len(text.partition(".")[2])
        assert abs(float(text.replace(",", "")) - number) <= 0.5001 * 10**-decimals


def cells(rows):
    header, *rows = rows
    return {(row[0], name): cell for row in rows for name, cell in zip(header, row, strict=True)}


@pytest.mark.parametrize("seed", range(6))
def test_the_table_the_json_the_report_and_wandb_agree(seed, tmp_path, capsys, read_back):
    has_unseen, truth = make_sweep(tmp_path / "sweep", np.random.default_rng(seed))
    command = ["eval", str(tmp_path / "sweep"), f"--episodes={EPISODES}", "--random=false"]
    command += ["--games=seen,held_out"] if has_unseen else []
    assert main([*command, "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    is_tracked = seed in TRACKED
    assert main([*command, "--wandb.mode=offline"] if is_tracked else command) == 0
    blocks = [block.splitlines() for block in re.split(r"\n\s*\n", capsys.readouterr().out)]
    rows = [[re.split(r"\s{2,}", line.strip()) for line in block] for block in blocks[:-1]]
    printed = {block[0][0]: cells(block) for block in reversed(rows)}
    page = Page(report(tmp_path / "sweep", out=tmp_path / "paper"))
    parts = [part for run in (tmp_path / "sweep").iterdir() for part in read_back(run)]
    tracked = {part["run"][0]["display_name"]: part["rows"][0] for part in parts}
    tracked_tables = collections.defaultdict(list)
    for file in (file for part in parts for file in part["files_in"].rglob("*.table.json")):
        tracked_tables[re.match("[a-z]+", file.name)[0]] += json.loads(file.read_text())["data"]

    assert document["experiments"].keys() == truth.keys()
    assert len(tracked) == len(truth) * is_tracked
    groups = [(False, "seen", "Seen games"), (True, "held_out", "Held-out games")]
    for (label, games), (held_out, group, title) in itertools.product(
        truth.items(), groups[: 1 + has_unseen]
    ):
        ours, row = document["experiments"][label], tracked.get(f"{label}-eval")
        exported = (tmp_path / "paper" / f"games-{group}.csv").read_text().splitlines()
        for game in [game for game, kind in games if kind == held_out]:
            runs, each = games[game, held_out], ours["games"][game]
            expected = naive_game(runs)
            assert each["held_out"] == held_out
            assert each["returns"] == [score for run in sorted(runs) for score in runs[run]]
            assert [each["mean"], *(each["interval"] or [])] == pytest.approx(expected)
            assert_shows(printed[title][game, label], expected)
            assert_shows(cells(page.tables[f"games-{group}"])[game, label], expected)
            assert float(cells(csv.reader(exported))[game, label]) == pytest.approx(expected[0])
            if row:
                name = f"eval/{'held_out' if held_out else 'returns'}/{game}"
                assert row[name] == pytest.approx(expected[0])
                line = [game, held_out, each["mean"], *(each["interval"] or [None] * 2)]
                assert line in [other[:5] for other in tracked_tables["games"]]

        names = {"iqm": "IQM", "median": "Median", "mean": "Mean"}
        names["optimality_gap"] = "Optimality gap"
        for name, value in zip(names, naive_aggregate(games, held_out), strict=True):
            found = ours["aggregate"][group][name]
            assert found["value"] == pytest.approx(value)
            expected = [value, *(found["interval"] or [])]
            assert_shows(printed[f"{title}, human-normalised"][label, names[name]], expected)
            assert_shows(cells(page.tables[f"aggregate-{group}"])[label, names[name]], expected)
            if row:
                assert row[f"eval/{group}_{name}"] == pytest.approx(value)

    shown = [row for name in page.tables if "improvement" in name for row in page.tables[name][1:]]
    in_terminal = [row for block in rows if block[0][1] == "Against" for row in block[1:]]
    assert document["improvement"] and shown == in_terminal
    for pair, row in zip(document["improvement"], shown, strict=True):
        sides = truth[pair["experiment"]], truth[pair["over"]]
        value = naive_improvement(*sides, pair["group"] == "held_out")
        assert pair["value"] == pytest.approx(value)
        assert_shows(row[-1], [value, *pair["interval"]])
        line = [pair["experiment"], pair["over"], pair["games"], pair["value"], *pair["interval"]]
        assert (line in tracked_tables["improvement"]) == is_tracked
