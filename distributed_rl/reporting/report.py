"""`report`: from run folders to one HTML file that needs no other file and no network."""

import base64
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jinja2

from distributed_rl import curve_plots
from distributed_rl.errors import InputError
from distributed_rl.reporting import figures, reading, report_tables
from distributed_rl.reporting.figures import ReportFigure
from distributed_rl.results import score_tables, summary
from distributed_rl.runs import experiments, files
from distributed_rl.tables import Table, to_csv

PAGE_SUFFIXES = (".html", ".htm")
MEDIA_BYTES = 9_000_000  # a third more in the page, which then stays under 20 MB
MEDIA_TYPES = {".png": "image/png", ".gif": "image/gif", ".mp4": "video/mp4"}

logger = logging.getLogger(__name__)


class MediaFile(NamedTuple):
    name: str
    type: str
    data: bytes | None
    """None if there was no room for it."""


def report(
    *runs: str | Path | list, out: str | Path = "report.html", title: str = "Results"
) -> Path:
    """Does what `drl report` does, and returns the page's path.

    Each of `runs` is a run folder, or a folder of them such as a sweep's. If `out` is a folder, it
    gets report.html, each table as CSV and LaTeX, and each figure as SVG and PDF.
    """
    out = Path(out).expanduser()
    is_folder = out.is_dir() or not (out.exists() or out.suffix[1:].isalpha())
    if not is_folder and out.suffix.lower() not in PAGE_SUFFIXES:
        raise InputError(f"out={out} must name an .html file or a folder")
    listed = [run for each in runs for run in (each if isinstance(each, list) else [each])]
    trained, baselines = reading.read_all(listed)
    sections = _sections(trained, baselines)
    parts = [part for section in sections.values() for part in section]
    contents = _as_files(parts, ["svg", "pdf"] if is_folder else ["svg"])
    media = _media({**trained, **baselines})
    page = _template().render(title=title, sections=sections, contents=contents, media=media)

    path = out / "report.html" if is_folder else out
    try:
        if is_folder:
            for name, data in contents.items():
                with files.atomic(out / name) as scratch:
                    scratch.write_bytes(data)
        files.write_text(path, page)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    return path


def _as_files(parts: list[Table | ReportFigure | str], formats: list[str]) -> dict[str, bytes]:
    """By file name: each figure in these formats, and each table as CSV and LaTeX."""
    shown = [part for part in parts if isinstance(part, ReportFigure)]
    line_styles = curve_plots.styles(panel for figure in shown for panel in figure.panels)
    contents = {}
    for figure in shown:
        drawn = curve_plots.draw(figure.panels, line_styles, formats, figure.in_pairs)
        for suffix, data in drawn.items():
            contents[f"{figure.name}.{suffix}"] = data
    for part in parts:
        if isinstance(part, Table):
            contents[f"{part.name}.csv"] = to_csv(part.values()).encode()
            contents[f"{part.name}.tex"] = part.latex().encode()
    return contents


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("page.html.jinja")


def _sections(
    runs: dict[Path, reading.TrainingRun], baselines: dict[Path, reading.BaselineRun]
) -> dict[str, list[Table | ReportFigure | str]]:
    """What the page holds, by heading: the answer first, and then what it rests on."""
    groups = experiments.group({path: run.config for path, run in runs.items()})
    labels = {path: each.label for each in groups for path in each.runs}
    recorded, every = reading.read_scores(runs, labels)
    columns = summary.columns(summary.latest(recorded))
    comparison = summary.compare(columns)
    seeds = figures.gather(runs, labels, every)
    summaries = comparison["experiments"]
    notes = " ".join(score_tables.notes(summaries)) if summaries else ""
    sections: dict[str, list] = {
        "Over all games": [
            *score_tables.aggregates(summaries),
            *figures.over_games(seeds, columns),
            *score_tables.improvement(comparison["improvement"]),
        ],
        "Each game": [
            *score_tables.by_game(summaries),
            *score_tables.info(summaries),
            score_tables.overview(summaries),
            notes,
            *figures.by_game(seeds, runs, baselines.values()),
            figures.own_numbers(seeds),
        ],
        "Baselines": [
            report_tables.baseline(number, run) for number, run in enumerate(baselines.values(), 1)
        ],
        "Runs": [
            report_tables.settings(groups),
            figures.throughput(seeds),
            report_tables.scores(summaries),
            report_tables.progress(runs, labels),
        ],
    }
    return {heading: list(filter(_has_content, parts)) for heading, parts in sections.items()}


def _has_content(part: Table | ReportFigure | str) -> bool:
    if isinstance(part, ReportFigure):
        return bool(part.panels)
    return bool(part.rows if isinstance(part, Table) else part)


def _media(runs: Mapping[Path, reading.TrainingRun | reading.BaselineRun]) -> list[MediaFile]:
    found = []
    room = MEDIA_BYTES
    for path, run in runs.items():
        for file in sorted([*path.glob("pictures/[!.]*"), *path.glob("videos/[!.]*")]):
            if file.suffix in MEDIA_TYPES and file.is_file():
                data = file.read_bytes() if file.stat().st_size <= room else None
                room -= len(data or b"")
                found.append(MediaFile(f"{run.name}: {file.name}", MEDIA_TYPES[file.suffix], data))
    left_out = [each for each in found if each.data is None]
    if left_out:
        logger.warning("%d videos or images are only named, to keep the page small.", len(left_out))
    return found
