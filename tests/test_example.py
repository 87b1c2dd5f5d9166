import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/plain_loop.py"


def test_the_plain_loop_learns_cartpole_without_ray():
    command = [sys.executable, "-X", "importtime", EXAMPLE]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    first, last = map(int, re.findall(r"scored (\d+)", done.stdout))
    assert first < 40 and last > 200
    assert not re.search(r"\| +ray$", done.stderr, re.MULTILINE)
