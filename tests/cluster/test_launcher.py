"""`ray up cluster/aws.yaml`: Ray's own launcher, against a mock of AWS and of the nodes' shells."""

import json
import re
import shlex
import types
from pathlib import Path

import boto3
import pytest
import ray
import yaml
from ray.autoscaler._private import commands
from ray.autoscaler._private.providers import _get_node_provider
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.instance_manager.ray_installer import RayInstaller

FOLDER = Path(__file__).parents[2] / "cluster"
DOCKERFILE = (FOLDER / "Dockerfile").read_text()
IMAGE_ENVIRONMENT = [
    pair for line in re.findall(r"^ENV (.*)", DOCKERFILE, re.MULTILINE) for pair in line.split()
]
USER_HOME = "/home/" + re.search(r"useradd --create-home --uid 1000 (\w+)", DOCKERFILE)[1]

pytestmark = pytest.mark.skipif(
    not ray.__version__.startswith(re.search(r"ARG RAY=(\d+\.\d+)", DOCKERFILE)[1]),
    reason="the launcher must be of the image's release",
)


class Host:
    """Stands for `subprocess`. It keeps what is sent over SSH, and answers as Docker does."""

    def __init__(self):
        self.commands, self.files = [], {}

    def check_call(self, command, **options):
        if command[0] == "rsync":
            self.files[Path(command[-1]).name] = Path(command[-2]).expanduser().read_text()
        else:
            self.commands.append(shlex.split(command[-1])[0])

    def check_output(self, command):
        answers = {
            "command -v docker": "/usr/bin/docker",
            ".State.Running": "false",
            ".Config.Env": json.dumps(IMAGE_ENVIRONMENT),
            ".Runtimes": "map[nvidia:{nvidia-container-runtime []} runc:{runc []}]",
            "/proc/meminfo": "MemAvailable: 120000000 kB",
            "printenv HOME": USER_HOME,  # Docker sets it from /etc/passwd, for a running container
        }
        return next(text for asked, text in answers.items() if asked in command[-1]).encode()

    def ran(self, words):
        (command,) = [command for command in self.commands if words in command]
        return command

    def options(self, flag):
        words = shlex.split(self.ran("docker run").partition("docker run")[2].rstrip(")"))
        return [words[i + 1] for i, word in enumerate(words) if word == flag]


@pytest.fixture(scope="module")
def hosts(s3, tmp_path_factory):
    """The head after `ray up`, and a worker after the head's autoscaler has set it up."""
    home = tmp_path_factory.mktemp("home")
    head, worker = Host(), Host()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setattr("tempfile.tempdir", str(home))
        patch.setattr("time.sleep", lambda seconds: None)  # it gives AWS 15 s to make a role
        text = (FOLDER / "aws.yaml").read_text()
        ec2 = boto3.client("ec2", yaml.safe_load(text)["provider"]["region"])
        text = text.replace("AMI_ID", ec2.register_image(Name="gpu")["ImageId"])
        config = commands._bootstrap_config(yaml.safe_load(text), no_config_cache=True)
        commands.get_or_create_head_node(config, "aws.yaml", False, False, True, None, _runner=head)

        for name, content in head.files.items():
            (home / name).write_text(content)
        on_head = json.loads(head.files["ray_bootstrap_config.yaml"])
        provider = _get_node_provider(on_head["provider"], on_head["cluster_name"])
        machine = on_head["available_node_types"]["spot"]["node_config"]
        provider.create_node(machine, {"kind": "spot"}, 1)
        (node,) = provider.non_terminated_nodes({"kind": "spot"})
        instance = types.SimpleNamespace(instance_type="spot", cloud_instance_id=node)
        RayInstaller(provider, AutoscalingConfig(on_head), worker).install_ray(instance, "HEAD")
    return head, worker


def test_every_node_has_the_token_where_its_ray_looks(hosts):
    for host in hosts:
        assert host.files["auth_token"] == hosts[0].files["auth_token"] != ""
        targets = [mount.partition(":")[2] for mount in host.options("-v")]
        assert targets == [f"{USER_HOME}/.ray/auth_token"]
        assert "RAY_AUTH_MODE=token" in host.ran("ray start")


def test_the_heads_container_sees_its_gpu(hosts):
    head, _ = hosts
    assert "--runtime=nvidia" in head.ran("docker run")
    assert "NVIDIA_VISIBLE_DEVICES=all" in head.options("-e")
    # In the image, it would show a Kubernetes pod the cards of other pods.
    assert not any(pair.startswith("NVIDIA_VISIBLE_DEVICES") for pair in IMAGE_ENVIRONMENT)


def test_the_head_keeps_its_dashboard_private_and_installs_nothing(hosts):
    head, worker = hosts
    assert "--dashboard-host=127.0.0.1" in head.ran("ray start")
    assert f"--autoscaling-config={USER_HOME}/ray_bootstrap_config.yaml" in head.ran("ray start")
    assert not any("pip install" in command for command in head.commands + worker.commands)
