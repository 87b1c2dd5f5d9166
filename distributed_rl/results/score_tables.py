"""Lays a comparison out as tables, for the terminal and the report alike."""

from collections.abc import Iterator

from distributed_rl.config.env import EnvConfig
from distributed_rl.intervals import Estimate
from distributed_rl.results.statistics import MEASURES
from distributed_rl.results.summary import GROUPS, SUCCESS, Document, describe_arguments, span
from distributed_rl.tables import Table

Summaries = dict[str, Document]
"""By the experiment's label."""
TITLES = {"seen": "Seen games", "held_out": "Held-out games"}
MOST_GAMES_IN_ROW = 5


def score(figures: Document | None) -> Estimate:
    if not figures:
        return Estimate(None)
    return Estimate(figures["mean"], figures["interval"], len(figures["run_means"]) == 1)


def normalized(figures: Document) -> Estimate:
    return Estimate(figures["human_normalized"], style="z.3f")


def overview(summaries: Summaries) -> Table:
    rows = []
    for label, summary in summaries.items():
        played = summary["games"].values()
        steps = _count({game["step"] for game in played})
        seeds = _count({len(game["run_means"]) for game in played})
        episodes = _count({len(game["returns"]) // len(game["run_means"]) for game in played})
        rows.append([label, steps, len(played), seeds, episodes])
    header = ["Experiment", "Step", "Games", "Seeds", "Episodes"]
    return Table("experiments", "What was evaluated. Episodes are of each seed.", header, rows)


def _count(counts: set[int]) -> int | str:
    """A number where there is one, so that a spreadsheet gets a number."""
    return span(counts) if len(counts) > 1 else min(counts)


def _task_suffixes(summaries: Summaries) -> dict[str, str]:
    """By experiment: what follows a game's name, if not all played it with the same arguments."""
    tasks = {label: describe_arguments(each["protocol"]) for label, each in summaries.items()}
    differ = len(set(tasks.values())) > 1
    return {label: f" ({task})" if task and differ else "" for label, task in tasks.items()}


def by_game(summaries: Summaries) -> Iterator[Table]:
    """A row for each game and a column for each experiment."""
    suffixes = _task_suffixes(summaries)
    for group, held_out in GROUPS.items():
        cells: dict[str, Summaries] = {}
        for label, summary in summaries.items():
            for figures in summary["games"].values():
                if figures["held_out"] == held_out:
                    cells.setdefault(figures["game"] + suffixes[label], {})[label] = figures
        labels = [label for label in summaries if any(label in row for row in cells.values())]
        is_rated = len(summaries) == 1 and group in next(iter(summaries.values()))["aggregate"]
        has_random = any(each["random"] for row in cells.values() for each in row.values())
        header = [TITLES[group], *labels]
        if has_random:
            header.append("Random")
        if is_rated:
            header.append("Human-normalised")
        rows = []
        for game, by_label in cells.items():
            row = [game, *(score(by_label.get(label)) for label in labels)]
            if has_random:
                row.append(_random(by_label, summaries))
            if is_rated:
                row += [normalized(figures) for figures in by_label.values()]
            rows.append(row)
        if rows:
            yield Table(f"games-{group}", "Mean raw score.", header, rows)


def _random(by_label: Summaries, summaries: Summaries) -> Estimate:
    """One game's score of random play, if there is one that holds for every experiment."""
    protocols = {label: describe_protocol(summaries[label]["protocol"]) for label in by_label}
    means = {label: each["random"]["mean"] for label, each in by_label.items() if each["random"]}
    covers_all = {protocols[label] for label in means} == set(protocols.values())
    values = set(means.values())
    return Estimate(values.pop() if covers_all and len(values) == 1 else None)


def info(summaries: Summaries) -> Iterator[Table]:
    """A row for each of each game's own numbers, and a column for each experiment."""
    cells: dict[tuple[str, str], dict[str, Estimate]] = {}
    suffixes = _task_suffixes(summaries)
    for label, summary in summaries.items():
        for each in summary["games"].values():
            game = each["game"] + suffixes[label] + (" (held out)" if each["held_out"] else "")
            for key, mean in each.get("info", {}).items():
                has_one_seed = len(each["runs"]) == 1
                style = ".3f" if key == SUCCESS else ",.4g"
                estimate = Estimate(mean, each["info_intervals"][key], has_one_seed, style)
                name = "success rate" if key == SUCCESS else f"info/{key}"
                cells.setdefault((game, name), {})[label] = estimate
    rows = [
        [game, name, *(by_label.get(label, Estimate(None)) for label in summaries)]
        for (game, name), by_label in cells.items()
    ]
    if rows:
        caption = "Means of the numbers that an episode's last step gives in its info."
        yield Table("info", caption, ["Game", "Number", *summaries], rows, names=2)


def aggregates(summaries: Summaries) -> Iterator[Table]:
    for group, title in TITLES.items():
        totals = {
            label: summary["aggregate"][group]
            for label, summary in summaries.items()
            if group in summary["aggregate"]
        }
        rows = [
            [label, total["games"], total["runs"], *(_measure(total, name) for name in MEASURES)]
            for label, total in totals.items()
        ]
        if sum(total["games"] * total["runs"] for total in totals.values()) > 1:
            header = [f"{title}, human-normalised", "Games", "Seeds", *MEASURES.values()]
            caption = "Over the games that have a human score: 0 is random play, 1 is human."
            yield Table(f"aggregate-{group}", caption, header, rows)


def by_step(label: str, history: list[Document]) -> Table:
    """A row for each step. Many games are shown by their IQM alone."""
    groups = [group for group in GROUPS if any(group in each["aggregate"] for each in history)]
    games = list(dict.fromkeys(game for each in history for game in each["games"]))
    if groups and len(games) > MOST_GAMES_IN_ROW:
        games = []
    rows = [
        [
            each["step"],
            span(len(game["run_means"]) for game in each["games"].values()),
            len(each["games"]),
            *(score(each["games"].get(game)) for game in games),
            *(_measure(each["aggregate"].get(group), "iqm") for group in groups),
        ]
        for each in history
    ]
    iqms = [f"IQM, {group.replace('_', ' ')}" for group in groups]
    return Table("steps", "", [f"{label}: step", "Seeds", "Games", *games, *iqms], rows, names=0)


def _measure(total: Document | None, name: str) -> Estimate:
    if not total:
        return Estimate(None)
    return Estimate(**total[name], over_episodes=total["resampled"] == "episodes", style="z.3f")


def improvement(pairs: list[Document]) -> Iterator[Table]:
    for group, title in TITLES.items():
        rows = []
        for pair in pairs:
            if pair["group"] == group:
                probability = Estimate(pair["value"], pair["interval"], style=".2f")
                rows.append([pair["experiment"], pair["over"], pair["games"], probability])
        header = [title, "Against", "Games", "Probability of improvement"]
        caption = "The probability that a run beats a run of the other, on a game that both played."
        if rows:
            yield Table(f"improvement-{group}", caption, header, rows, names=2)


def notes(summaries: Summaries) -> Iterator[str]:
    """What a reader must know to take the figures rightly."""
    protocols = {label: describe_protocol(each["protocol"]) for label, each in summaries.items()}
    if len(set(protocols.values())) == 1:
        yield from set(protocols.values())
    else:
        yield from (f"{label}: {text}" for label, text in protocols.items())
    played = [game for summary in summaries.values() for game in summary["games"].values()]
    yield "Brackets are 95% intervals over seeds, given only where the scores show a spread."
    if any(len(game["run_means"]) == 1 and game["interval"] for game in played):
        yield "† One seed: the interval is over episodes. It describes that agent, not the method."
    for label, summary in summaries.items():
        capped = [
            f"{game['capped']} of {len(game['returns'])} in {name}"
            for name, game in summary["games"].items()
            if game["capped"]
        ]
        if capped:
            yield f"{label}: env.max_frames cut episodes short: {', '.join(capped)}."


def describe_protocol(protocol: Document) -> str:
    text = f"Raw scores at ε {protocol['epsilon']:g}"
    if "frame_skip" in protocol:
        text += f"; {EnvConfig.model_construct(**protocol).describe()}"
        standard = EnvConfig().max_frames
        if protocol["max_frames"] != standard:
            text += f". The human and random references had a cap of {standard:,} frames"
    if arguments := describe_arguments(protocol):
        text += f"; {arguments}"
    return f"{text}."
