"""The files in cluster/, as far as they can be checked with no cloud, Kubernetes or Slurm."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.kuberay import autoscaling_config

from distributed_rl.cli.main import main

FOLDER = Path(__file__).parents[2] / "cluster"
RAY_JOB = yaml.safe_load((FOLDER / "rayjob.yaml").read_text())["spec"]


def test_the_ray_job_runs_a_valid_command_on_the_images_ray(capsys):
    command = [word for word in shlex.split(RAY_JOB["entrypoint"]) if "--mirror" not in word]
    assert main([*command[1:], "--print_config"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["exploration"]["kind"] == "ladder"
    version = RAY_JOB["rayClusterSpec"]["rayVersion"]
    assert f"ARG RAY={version}\n" in (FOLDER / "Dockerfile").read_text()


def test_the_ray_job_starts_with_its_head_and_rays_autoscaler_can_add_all_its_workers():
    cluster = RAY_JOB["rayClusterSpec"]
    assert cluster["enableInTreeAutoscaling"]
    assert [group["replicas"] for group in cluster["workerGroupSpecs"]] == [0]
    resource = {"metadata": {"name": "a", "namespace": "default"}, "spec": cluster}
    config = autoscaling_config._derive_autoscaling_config_from_ray_cr(resource)
    kinds = config["available_node_types"]
    assert kinds[config["head_node_type"]]["resources"]["GPU"] == 1
    assert kinds["cpu"]["min_workers"] == 0
    wanted = int(re.search(r"workers.count=(\d+)", RAY_JOB["entrypoint"])[1])
    assert kinds["cpu"]["max_workers"] * kinds["cpu"]["resources"]["CPU"] >= wanted


def test_the_submitter_fails_before_kuberay_gives_a_lost_head_up_for_good():
    pod = RAY_JOB["submitterPodTemplate"]["spec"]
    assert RAY_JOB["backoffLimit"] > 0
    assert (RAY_JOB["submitterConfig"]["backoffLimit"], pod["restartPolicy"]) == (0, "Never")
    probe = pod["containers"][0]["livenessProbe"]
    probing = probe["failureThreshold"] * probe["periodSeconds"] + probe["timeoutSeconds"]
    assert probing + pod["terminationGracePeriodSeconds"] < 300 / 2
    assert all(each["tolerationSeconds"] < 300 / 2 for each in pod["tolerations"])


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
