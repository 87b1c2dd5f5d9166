"""`drl submit` against a real job server, with its token, and a mirror on a real S3 server."""

import json
import os
import shutil
import subprocess
import sys
import types

import psutil
import pytest
import ray
import yaml

from benchmarks.local_cluster import REPOSITORY, local_cluster
from distributed_rl.cli.main import main
from distributed_rl.errors import RunError
from distributed_rl.jobs import submit as jobs

ENVIRONMENT = """
from pathlib import Path
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
steps = int(Path(__file__).with_name("steps.txt").read_text())
gymnasium.register("Short-v0", CartPoleEnv, max_episode_steps=steps)
"""


@pytest.fixture(scope="module")
def cluster(s3):
    with local_cluster(2, job_server=True) as cluster:
        yield cluster


@pytest.fixture
def project(tmp_path):
    (tmp_path / "mine").mkdir()
    for name, text in {
        "mine/__init__.py": "",
        "mine/short.py": ENVIRONMENT,
        "mine/steps.txt": "5",
        "mine/unrelated.py": "PASSWORD = 'private'",
        ".env": "PASSWORD=private",
        "mine.yaml": "# private\ngames: [mine.short:Short-v0]\nseed: 7\nwandb: {mode: disabled}",
    }.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def submit(cluster, project, *arguments, **environment):
    command = ["submit", f"--address=http://{cluster.nodes.webui_url}", *arguments]
    return subprocess.run(
        [sys.executable, "-m", "distributed_rl", *command],
        cwd=project,
        env=os.environ | {"RAY_ADDRESS": "127.0.0.1:1"} | environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_a_job_trains_on_the_head_and_a_new_head_resumes_it_from_the_mirror(
    cluster, project, bucket
):
    name = "runs/a b; $(touch x)"
    common = (f"--run_dir={name}", f"--mirror=s3://{bucket.name}/a", "--include=mine/steps.txt")
    first = submit(cluster, project, "debug", "mine.yaml", *common)
    assert first.returncode == 0, first.stdout + first.stderr
    assert "Stopped by total_steps at step 2,000" in first.stdout
    run = cluster.home / name
    history = (run / "metrics.jsonl").read_text()
    assert json.loads(history.splitlines()[-1])["charts/recent_return"] == 5

    (uploaded,) = cluster.home.glob("ray/session_latest/runtime_resources/working_dir_files/*/")
    names = {file.name for file in uploaded.rglob("*.*") if file.suffix != ".pyc"}
    assert names == {"__init__.py", "short.py", "steps.txt"}

    shutil.rmtree(run)
    games = "--games=mine.short:Short-v0"
    second = submit(cluster, project, games, *common, "--total_steps=2500", "--json")
    assert json.loads(second.stdout)["steps"] == 2500, second.stderr
    assert "Resuming at step 2,000" in second.stderr and "of saved replay" in second.stderr
    assert yaml.safe_load((run / "config.yaml").read_text())["seed"] == 7
    assert (run / "metrics.jsonl").read_text().startswith(history)

    refused = submit(cluster, project, games, *common, "--seed=8")
    assert refused.returncode == 2
    assert "cannot change seed" in refused.stdout

    written = [item.get()["Body"].read() for item in bucket.objects.all()]
    written += [file.read_bytes() for file in run.rglob("*") if file.is_file()]
    written += [(done.stdout + done.stderr).encode() for done in (first, second)]
    token = (cluster.home / ".ray/auth_token").read_text().strip()
    for secret in token, os.environ["AWS_SECRET_ACCESS_KEY"], "# private":
        assert not any(secret.encode() in data for data in written)


def test_a_package_installed_on_pythonpath_is_not_uploaded(tmp_path, monkeypatch):
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info/RECORD").write_text("theirs.py,,\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for name in "theirs", "ours":
        (file := tmp_path / f"{name}.py").touch()
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__file__=str(file)))
    assert [place.name for place, _ in jobs._own_modules()] == ["ours.py"]


def test_the_job_server_wants_its_token(cluster, project):
    done = submit(cluster, project, "debug", RAY_AUTH_TOKEN="another")
    assert done.returncode == 2
    assert "needs its cluster's token" in done.stderr


def test_a_cluster_of_another_release_is_named_in_one_line(cluster):
    program = (
        "import ray; from distributed_rl import ray_session; ray.__version__ = '2.0.0'\n"
        f"with ray_session.connect({cluster.nodes.address!r}): pass"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    cause = done.stderr.splitlines()[-1]
    assert "InputError: cannot join the Ray cluster" in cause
    assert f"it runs Ray {ray.__version__} on Python" in cause and "this is Ray 2.0.0" in cause


def test_a_head_that_goes_silent_is_not_followed_for_ever(cluster, monkeypatch):
    monkeypatch.setattr(jobs, "PING_SECONDS", 0.1)
    monkeypatch.setattr(jobs, "SILENT_SECONDS", 0.5)
    server = psutil.Process(cluster.nodes.head_node.all_processes["dashboard"][0].process.pid)

    def start(client, entrypoint, uploads):
        server.suspend()  # its sockets stay open, as those of a machine that is gone seem to
        return "job"

    monkeypatch.setattr(jobs, "_start", start)
    try:
        with pytest.raises(RunError, match="the job server has not answered"):
            jobs.submit(["debug"], f"http://{cluster.nodes.webui_url}", print)
    finally:
        server.resume()


@pytest.mark.skipif(not shutil.which("wget"), reason="needs wget, as the image has")
def test_the_ray_jobs_probe_tells_a_live_head_from_a_lost_one(cluster):
    job = yaml.safe_load((REPOSITORY / "cluster/rayjob.yaml").read_text())["spec"]
    probe = job["submitterPodTemplate"]["spec"]["containers"][0]["livenessProbe"]["exec"]["command"]
    for address, is_alive in (cluster.nodes.webui_url, True), ("127.0.0.1:1", False):
        environment = {"PATH": os.environ["PATH"], "RAY_DASHBOARD_ADDRESS": address}
        assert (subprocess.run(probe, env=environment).returncode == 0) == is_alive


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--learner.lr=fast", "learner.lr"),
        ("--games=pnog", "did you mean 'pong'"),
        ("missing.yaml", "cannot read missing.yaml"),
        ("--include=../other.txt", "not a file under the current folder"),
        ("--mirror=s3://key:secret@bucket/a", "no password"),
        ("--address=127.0.0.1:6379", "job server's URL"),
        ("--address=http://127.0.0.1:1", "no Ray job server answers"),
    ],
)
def test_mistakes_are_refused_before_anything_is_sent(capsys, argument, cause):
    assert main(["submit", "--address=http://127.0.0.1:1", argument]) == 2
    assert cause in capsys.readouterr().err
