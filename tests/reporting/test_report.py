import base64
import csv
import subprocess
import sys

import numpy as np
import pytest
import scipy.stats

from distributed_rl import curve_plots
from distributed_rl.baselines.baseline import baseline
from distributed_rl.cli.main import main
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.curve_plots import Curve
from distributed_rl.reporting import curves, reading
from distributed_rl.reporting import report as report_module
from distributed_rl.reporting.curves import SeedCurve
from distributed_rl.reporting.report import report
from distributed_rl.runs.folder import RunFolder
from tests.made_up import Page, scored_run


def make_run(path, returns=(-21, -10, 5), game="pong", **settings):
    folder = RunFolder(path)
    folder.write_config(load(Config, [{"games": game}, settings]))
    for number, score in enumerate(returns, 1):
        step = number * 250_000
        row = {"global_step": step, "frames": 4 * step, "episodes": number, "wall_time": step / 500}
        folder.append(row | {f"returns/{game}": score, "charts/recent_return": score})
    return folder


@pytest.fixture
def drawn(monkeypatch):
    """The curves that the report draws, by their panel's title and axes, and then by label."""
    found = {}
    draw = curve_plots.draw

    def watched(panels, *arguments):
        found.update({(each.title, each.x_label, each.y_label): each.curves for each in panels})
        return draw(panels, *arguments)

    monkeypatch.setattr(curve_plots, "draw", watched)
    return found


@pytest.mark.parametrize(("is_finished", "complete"), [(False, 2), (True, 3)])
def test_a_band_is_an_interval_and_needs_three_seeds(is_finished, complete):
    x = np.array([1.0, 2, 3])
    each = [Curve(x, 10 * x), Curve(x, 20 * x), Curve(x[:2], 60 * x[:2])]
    curve = curves.over_seeds(
        [SeedCurve(None, "pong", c, is_finished) for c in each], is_exact=False
    )

    assert curve.y.tolist() == [30, 60, 45]
    expected = scipy.stats.ttest_1samp([10, 20, 60], 0).confidence_interval()
    assert (curve.low[0], curve.high[0]) == pytest.approx(expected)
    assert np.isnan(curve.low[2])
    assert curve.complete == complete


@pytest.mark.parametrize(
    ("ending", "is_finished"),
    [
        ({"total_steps": 750_000}, True),
        ({"max_minutes": 25}, True),
        ({"stop_at_return": 5}, True),
        ({}, False),
    ],
)
def test_finished_runs_are_not_drawn_as_unfinished(tmp_path, drawn, ending, is_finished):
    make_run(tmp_path / "a", (-21, -10, 5), **ending)
    make_run(tmp_path / "b", (-21, -15, -9, 5), seed=1, **ending)
    page = Page(report(tmp_path, out=tmp_path / "r.html"))

    for axis in "frames", "time":
        (curve,) = drawn["pong", axis, "return"].values()
        assert (curve.complete == len(curve.x)) == is_finished
    assert {row[5] for row in page.tables["runs"][1:]} == {"yes" if is_finished else "no"}


def test_smoothing_weighs_each_row_by_its_episodes(tmp_path):
    folder = make_run(tmp_path / "a", [])
    for frames, episodes, score in (1, 1, 0), (2, 4, 8), (1000, 5, 1):
        row = {"global_step": frames, "frames": frames, "wall_time": frames, "episodes": episodes}
        folder.append(row | {"returns/pong": score})

    (run,) = reading.read_all([folder.path])[0].values()

    assert run.curves["frames", "pong"].y.tolist() == [6, 1]


def test_dopamine_is_cut_to_the_length_of_the_runs():
    curve = curves.dopamine("pong", 7e6)["Dopamine DQN"]

    assert (curve.x / 1e6).tolist() == [0.5, 1.5, 2.5, 3.5, 4.5, 7]
    assert curve.y[[0, -1]] == pytest.approx([-20.35, (-15.36 - 4.93) / 2])


@pytest.mark.parametrize(("sticky", "is_drawn"), [(0.25, True), (0, False)])
def test_dopamine_is_drawn_and_credited_only_under_its_protocol(tmp_path, sticky, is_drawn):
    make_run(tmp_path / "a", env={"sticky_actions": sticky})
    page = Page(report(tmp_path, out=tmp_path / "r.html"))

    assert ("Dopamine Rainbow" in page.figures["return"]) == is_drawn
    assert ("Castro et al. 2018" in page.text) == is_drawn
    assert {"frames", "minutes"} <= set(page.figures["return"])


def test_experiments_are_told_apart_by_their_settings_and_not_by_seeds_or_workers(tmp_path):
    for steps in 1, 3:
        for seed in 0, 1:
            make_run(
                tmp_path / f"{steps}-{seed}",
                seed=seed,
                learner={"n_step": steps},
                workers={"count": 1 + seed},
            )
    page = Page(report(tmp_path, out=tmp_path / "r.html"))

    labels = ["learner.n_step=1", "learner.n_step=3"]
    assert [text for text in page.figures["return"] if "=" in text] == labels
    assert page.rows[:3] == [["Setting", *labels], ["learner.n_step", "1", "3"], page.rows[2]]
    progress = ["750,000", "no", "0:25:00", "500", "5.00", "0"]
    assert page.rows[-1] == ["3-1", labels[1], "pong", "1", *progress]


def test_evaluations_pool_over_seeds_but_never_over_protocols_or_steps(tmp_path, drawn):
    for seed, returns in enumerate([[9, 11], [12, 12], [16, 18]]):
        scored_run(tmp_path / f"run-{seed}", {"pong": [-20, -20]}, step=10, seed=seed)
        scored_run(tmp_path / f"run-{seed}", {"pong": returns}, step=20, seed=seed)
    scored_run(tmp_path / "run-0", {"pong": [20, 21]}, step=20, protocol={"sticky_actions": 0})
    for step in 10, 15:
        scored_run(tmp_path / "run-3", {"pong": [0, 0]}, step=step, seed=3)
    page = Page(report(tmp_path, out=tmp_path / "r.html"))

    low, high = scipy.stats.ttest_1samp([10, 12, 17], 0).confidence_interval()
    assert dict(zip(*page.tables["games-seen"], strict=True)) == {
        "Seen games": "pong",
        "run, step 20": f"13.0 [{low:.1f}, {high:.1f}]",
        "run, step 15": "0.000",
        "run, sticky_actions=0.0": "20.5 [14.1, 26.9]†",
    }
    curve = drawn["pong", "frames", "score"]["run"]
    assert (curve.x.tolist(), curve.y.tolist()) == ([40, 80], [-15, 13])  # one seed has step 15


def test_seeds_whose_steps_do_not_line_up_get_a_line_each(tmp_path, drawn):
    for seed, step in (0, 11), (0, 23), (1, 12), (1, 21):
        scored_run(tmp_path / f"run-{seed}", {"pong": [step]}, step=step, seed=seed)
    report(tmp_path, out=tmp_path / "r.html")

    curve = drawn["pong", "frames", "score"]["run"]
    np.testing.assert_equal(curve.y, [np.nan, 12, 21, np.nan, 11, 23])


def test_an_unfinished_evaluation_is_left_out(tmp_path):
    scored_run(tmp_path / "a", {"pong": [1, 2]}, step=10)
    scored_run(tmp_path / "a", {"pong": [-21, -21]}, step=20, planned=30)
    page = Page(report(tmp_path, out=tmp_path / "r.html"))

    assert page.tables["experiments"][1] == ["a", "10", "1", "1", "2"]


def test_the_answer_comes_first_and_everything_is_exported(tmp_path, drawn):
    rng, levels = np.random.default_rng(0), {"pong": (-20.7, 14.6), "boxing": (0.1, 12.1)}
    scores = rng.uniform(size=(2, 2, 2, 3))  # [experiments, steps, games, seeds]
    for (kind, step, number, seed), score in np.ndenumerate(scores):
        game, (random, human) = list(levels.items())[number]
        returns = {game: [random + score * (human - random)]}
        settings = {"seed": seed, "learner.n_step": 1 + kind}
        scored_run(tmp_path / f"{kind}{game}{seed}", returns, 100 + 100 * step, **settings)
    out = tmp_path / "paper"
    page = Page(report(tmp_path, out=out))

    assert page.order[:5] == ["aggregate-seen", "iqm", "profiles", "improvement-seen", "games-seen"]
    names = [f"{name}.{suffix}" for name in page.tables for suffix in ("csv", "tex")]
    names += [f"{name}.{suffix}" for name in page.figures for suffix in ("svg", "pdf")]
    assert {file.name for file in out.iterdir()} == {"report.html", *names}
    assert (out / "iqm.pdf").read_bytes().startswith(b"%PDF")

    iqms = scipy.stats.trim_mean(scores.reshape(2, 2, -1), 0.25, axis=-1)
    rows = list(csv.DictReader((out / "aggregate-seen.csv").read_text().splitlines()))
    lines = drawn["Seen games: evaluation", "frames", "human-normalised IQM"]
    profiles = drawn["Seen games", "human-normalised score τ", "share above τ"]
    for kind, (row, line) in enumerate(zip(rows, lines.values(), strict=True)):
        assert (line.x.tolist(), line.y) == ([400, 800], pytest.approx(iqms[kind]))
        last = [line.y[-1], line.low[-1], line.high[-1]]
        assert [float(row[key]) for key in ("IQM", "IQM low", "IQM high")] == pytest.approx(last)
        profile = profiles[f"learner.n_step={1 + kind}"]
        assert profile.y.tolist() == [(scores[kind, 1] > x).mean() for x in profile.x]


def test_a_report_needs_neither_torch_nor_ray():
    code = "import sys, distributed_rl.reporting.report; print({'torch', 'ray'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_run_in_progress_or_just_begun_is_reported(tmp_path):
    live, _ = make_run(tmp_path / "live"), make_run(tmp_path / "new", [], seed=1)
    with live.lock(), live.metrics_file.open("a") as file:
        print('{"global_step": 99', end="", file=file, flush=True)
        page = Page(report(tmp_path, out=tmp_path / "r.html"))

    assert [row[4] for row in page.rows[1:]] == ["750,000", "0"]
    assert "No episode" in Page(report(tmp_path / "new", out=tmp_path / "r.html")).text


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path):
    name = '_<script>$x_$ & "{{ 1 }}" 日本'
    folder = make_run(tmp_path / name)
    (folder.path / "videos").mkdir()
    (folder.path / "videos" / '"><b>.mp4').write_bytes(b"film")
    page = Page(report(folder.path, out=tmp_path / "r.html", title="<i>"))

    assert not page.tags & {"script", "b", "i", "link"}
    assert name in page.figures["return"]
    assert page.rows[-1][0] == name
    assert all(address.startswith("data:") for address in page.addresses)
    assert f"data:video/mp4;base64,{base64.b64encode(b'film').decode()}" in page.addresses


def test_videos_past_the_budget_are_only_named(tmp_path):
    videos = make_run(tmp_path / "a", []).path / "videos"
    videos.mkdir()
    for name in "abc":
        (videos / f"{name}.mp4").write_bytes(bytes(report_module.MEDIA_BYTES // 2))
    out = report(tmp_path, out=tmp_path / "r.html")

    assert out.stat().st_size < 13e6
    assert "c.mp4 (left out" in out.read_text()


def test_baselines_share_a_panel_with_dqn_on_the_same_environment(tmp_path):
    make_run(tmp_path / "dqn", game="CliffWalking-v1")
    settings = {"seeds": 2, "episodes": 20, "pictures": False, "wandb": {"mode": "disabled"}}
    done = baseline("sarsa", env="CliffWalking-v1", run_dir=tmp_path / "b", **settings)
    page = Page(report(tmp_path, out=tmp_path / "r.html"))

    texts = page.figures["return"]
    assert {"dqn", "sarsa", "steps"} <= set(texts)
    assert texts.count("CliffWalking-v1") == 2  # against steps, and against time
    (row,) = [row for row in page.rows if row[0] == "sarsa"]
    assert row[4] == f"{done['algorithms']['sarsa']['optimal_return']:g}".replace("-", "−")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "does not exist"),
        (["a/videos"], "holds no run"),
        (["broken"], "cannot read the run"),
        (["a", "--out=a/config.yaml"], "must name an .html file"),
        (["a", "--out=paper.pdf"], "must name an .html file"),
        (["a", "--out=a/config.yaml/paper"], "cannot write"),
        (["a", "--out=a/config.yaml/r.html"], "cannot write"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (make_run("a", []).path / "videos").mkdir()
    make_run("broken", []).config_file.write_text("just words")

    assert main(["report", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
