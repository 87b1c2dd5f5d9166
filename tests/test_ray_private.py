import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from distributed_rl import ray_private

ROOT = Path(__file__).parents[1]


def test_no_other_module_uses_a_private_name_of_rays():
    private = re.compile(r"\bray(\.\w+)*\.(_[a-z]|experimental|autoscaler)|\bRAY_[a-z]")
    files = (ROOT / "distributed_rl").rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["ray_private.py"]


def test_pip_admits_the_releases_that_the_code_does():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (ray,) = [each for each in map(Requirement, project["dependencies"]) if each.name == "ray"]
    assert tuple(ray.specifier.filter(f"2.{minor}" for minor in range(200))) == ray_private.RELEASES


@pytest.mark.parametrize("version", ["2.9.3", "3.0.0.dev0"])
def test_another_release_is_named_in_one_line(version):
    program = (
        f"import sys, ray; ray.__version__ = {version!r}\n"
        "from distributed_rl.cli.main import main; sys.exit(main(['submit', 'debug']))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 2
    assert re.fullmatch(f"drl: Ray {version} is installed, and this needs .*\n", done.stderr)
