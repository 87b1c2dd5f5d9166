import base64
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats

from distributed_rl.baselines.run import baseline
from distributed_rl.cli.main import main
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.reporting import curves, reading
from distributed_rl.reporting import run as report_module
from distributed_rl.reporting.curves import Curve
from distributed_rl.reporting.run import report
from distributed_rl.runs import files
from distributed_rl.runs.folder import RunFolder


class Page(HTMLParser):
    """What a browser would find: tags, addresses, table rows, and the text in each figure."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.rows, self.figures, self.text = set(), [], [], {}, ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.addresses += [attributes[key] for key in ("src", "href") if key in attributes]
        if tag == "tr":
            self.rows.append([])
        if "svg" in attributes.get("src", "")[:20]:
            svg = ElementTree.fromstring(base64.b64decode(attributes["src"].split(",")[1]))
            self.figures[attributes["alt"]] = [text.text for text in svg.findall(".//{*}text")]

    def handle_data(self, data):
        self.text += data
        if self.lasttag in ("td", "th") and data.strip():
            self.rows[-1].append(data)


def make_run(path, returns=(-21, -10, 5), game="pong", **settings):
    folder = RunFolder(path)
    folder.write_config(load(Config, [{"games": game}, settings]))
    for number, score in enumerate(returns, 1):
        step = number * 250_000
        row = {"global_step": step, "frames": 4 * step, "episodes": number, "wall_time": step / 500}
        folder.append(row | {f"returns/{game}": score, "charts/recent_return": score})
    return folder


def add_evaluation(folders, returns, step=750_000, sticky=0.25):
    """`returns` is by game, then by run."""
    games = {
        game: {"held_out": game != "pong", "returns": np.ravel(each).tolist(), "random": None}
        for game, each in returns.items()
    }
    document = {
        "checkpoints": [{"path": str(f.path / "checkpoints/x"), "step": step} for f in folders],
        "protocol": Config().env.model_dump() | {"epsilon": 0.001, "sticky_actions": sticky},
        "games": games,
    }
    for folder in folders:
        name = f"{step}-{sticky}.json"
        files.write_text(folder.path / "eval" / name, json.dumps(document))


def test_seeds_give_a_mean_and_a_band_as_far_as_each_has_come():
    x = np.array([1.0, 2, 3])
    curve = curves.over_seeds([Curve(x, 10 * x), Curve(x, 20 * x), Curve(x[:2], 60 * x[:2])])

    assert curve.y.tolist() == [30, 60, 45]
    assert (curve.low.tolist(), curve.high.tolist()) == ([10, 20, 30], [60, 120, 60])
    assert curve.complete == 2


def test_smoothing_weighs_each_row_by_its_episodes(tmp_path):
    folder = make_run(tmp_path / "a", [])
    for frames, episodes, score in (1, 1, 0), (2, 4, 8), (1000, 5, 1):
        row = {"global_step": frames, "frames": frames, "wall_time": frames, "episodes": episodes}
        folder.append(row | {"returns/pong": score})

    ((run,), _) = reading.read_all([folder.path])

    assert run.curves["frames", "pong"].y.tolist() == [6, 1]


def test_dopamine_is_cut_to_the_length_of_the_runs():
    curve = curves.dopamine("pong", 7e6)["Dopamine DQN"]

    assert (curve.x / 1e6).tolist() == [0.5, 1.5, 2.5, 3.5, 4.5, 7]
    assert curve.y[[0, -1]] == pytest.approx([-20.35, (-15.36 - 4.93) / 2])


@pytest.mark.parametrize(("sticky", "drawn"), [(0.25, True), (0, False)])
def test_dopamine_is_drawn_and_credited_only_under_its_protocol(tmp_path, sticky, drawn):
    make_run(tmp_path / "a", env={"sticky_actions": sticky})
    page = Page(report(tmp_path, out=tmp_path / "r.html"))

    assert ("Dopamine Rainbow" in page.figures["return"]) == drawn
    assert ("Castro et al. 2018" in page.text) == drawn
    assert {"frames", "minutes"} <= set(page.figures["return"])


def test_experiments_are_told_apart_by_their_settings_and_not_by_seeds(tmp_path):
    for steps in 1, 3:
        for seed in 0, 1:
            make_run(tmp_path / f"{steps}-{seed}", seed=seed, learner={"n_step": steps})
    page = Page(report(tmp_path, out=tmp_path / "r.html"))

    labels = ["learner.n_step=1", "learner.n_step=3"]
    assert [text for text in page.figures["return"] if "=" in text] == labels
    assert page.rows[:3] == [["Setting", *labels], ["learner.n_step", "1", "3"], page.rows[2]]
    progress = ["750,000 of 50,000,000", "0:25:00", "500", "5.0", "0"]
    assert page.rows[-1] == ["3-1", labels[1], "pong", "1", *progress]


def test_evaluations_pool_over_seeds_but_never_over_protocols_or_steps(tmp_path):
    folders = [make_run(tmp_path / f"run-{seed}", seed=seed) for seed in range(3)]
    add_evaluation(folders, {"pong": [[-20, -20]] * 3}, step=10)
    returns = {"pong": [[9, 11], [12, 12], [16, 18]], "qbert": [[1, 1]] * 3, "alien": [[1, 1]] * 3}
    add_evaluation(folders, returns)
    add_evaluation(folders[:1], {"pong": [[20, 21]]}, sticky=0)
    page = Page(report(tmp_path, out=tmp_path / "r.html"))

    low, high = scipy.stats.ttest_1samp([10, 12, 17], 0).confidence_interval()
    alone, pooled = sorted((row for row in page.rows if row[0] == "pong"), key=lambda row: row[3])
    score, normalized = f"13.0 [{low:.1f}, {high:.1f}]", f"{(13 + 20.7) / (14.6 + 20.7):.3f}"
    assert pooled == ["pong", "run", "750,000", "3", "2", score, "-", normalized]
    assert alone[3] == "1" and alone[5].startswith("20.5 [")
    assert page.text.index("Seen games") < page.text.index("Held-out games together")


def test_a_run_in_progress_or_just_begun_is_reported(tmp_path):
    live, _ = make_run(tmp_path / "live"), make_run(tmp_path / "new", [], seed=1)
    with live.lock(), live.metrics_file.open("a") as file:
        print('{"global_step": 99', end="", file=file, flush=True)
        page = Page(report(tmp_path, out=tmp_path / "r.html"))

    assert [row[4] for row in page.rows[1:]] == ["750,000 of 50,000,000", "0 of 50,000,000"]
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
