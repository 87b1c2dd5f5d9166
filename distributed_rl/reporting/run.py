"""`report`: from run folders to one HTML file that needs no other file and no network."""

import base64
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from distributed_rl.errors import InputError
from distributed_rl.reporting import experiments, figures, reading, tables
from distributed_rl.runs import files

MEDIA_BYTES = 9_000_000  # a third more in the page, which then stays under 20 MB
MEDIA_TYPES = {".png": "image/png", ".gif": "image/gif", ".mp4": "video/mp4"}

logger = logging.getLogger(__name__)


class Medium(NamedTuple):
    name: str
    type: str
    data: bytes | None
    """None if there was no room for it."""


def report(
    *runs: str | Path | list, out: str | Path = "report.html", title: str = "Results"
) -> Path:
    """Does what `drl report` does, and returns the page's path.

    Each of `runs` is a run folder, or a folder of them such as a sweep's.
    """
    out = Path(out).expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"out={out} must name an .html file")
    listed = [run for each in runs for run in (each if isinstance(each, list) else [each])]
    trained, baselines = reading.read_all(listed)
    groups = experiments.group(trained)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    sections = {
        "Evaluation": [*tables.evaluation(groups)],
        "Baselines": [*map(tables.baseline, baselines)],
        "Settings": [tables.settings(groups)],
        "Runs": [tables.runs(groups)],
    }
    page = environment.get_template("page.html.jinja").render(
        title=title,
        figures=figures.draw_all(groups, baselines),
        sections={name: [table for table in each if table.rows] for name, each in sections.items()},
        media=_media([*trained, *baselines]),
    )
    try:
        files.write_text(out, page)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    return out


def _media(runs: Sequence[reading.Run | reading.Baseline]) -> list[Medium]:
    found, room = [], MEDIA_BYTES
    for run in runs:
        for file in sorted([*run.path.glob("pictures/[!.]*"), *run.path.glob("videos/[!.]*")]):
            if file.suffix in MEDIA_TYPES and file.is_file():
                data = file.read_bytes() if file.stat().st_size <= room else None
                room -= len(data or b"")
                found.append(Medium(f"{run.name}: {file.name}", MEDIA_TYPES[file.suffix], data))
    if left_out := sum(medium.data is None for medium in found):
        logger.warning("%d videos or pictures are only named, to keep the page small.", left_out)
    return found
