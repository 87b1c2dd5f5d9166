"""The files in cluster/, as far as they can be checked with no cloud, Kubernetes or Slurm."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml

from distributed_rl.cli.main import main

FOLDER = Path(__file__).parents[2] / "cluster"
RAY_JOB = yaml.safe_load((FOLDER / "rayjob.yaml").read_text())["spec"]


def test_the_launcher_file_fits_rays_schema_and_keeps_the_dashboard_private():
    launcher = yaml.safe_load((FOLDER / "aws.yaml").read_text())
    schema = Path(ray.__file__).parent / "autoscaler/ray-schema.json"
    jsonschema.validate(launcher, json.loads(schema.read_text()))
    assert launcher["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in launcher["head_start_ray_commands"][-1]


def test_the_ray_job_runs_a_valid_command_on_this_ray(capsys):
    command = [word for word in shlex.split(RAY_JOB["entrypoint"]) if "--mirror" not in word]
    assert main([*command[1:], "--print_config"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["exploration"]["kind"] == "ladder"
    version = RAY_JOB["rayClusterSpec"]["rayVersion"]
    assert version.split(".")[:2] == ray.__version__.split(".")[:2]


def test_each_pod_has_room_for_its_object_store_and_processes():
    def gibibytes(text):
        return int(re.fullmatch(r"(\d+)Gi", text)[1])

    cluster = RAY_JOB["rayClusterSpec"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = group["template"]["spec"]
        store = int(group["rayStartParams"]["object-store-memory"]) / 2**30
        limits = pod["containers"][0]["resources"]["limits"]
        assert store < gibibytes(pod["volumes"][0]["emptyDir"]["sizeLimit"])
        replay, processes = 8, int(limits["cpu"])
        assert store + replay + processes < gibibytes(limits["memory"])


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_slurm_script_passes_shellcheck():
    done = subprocess.run(["shellcheck", FOLDER / "slurm.sbatch"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
