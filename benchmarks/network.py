"""`drl submit apex` on Atari across a slow network, through the loss of a node and of the head.

    python -m benchmarks.network --megabits=200 --delay_ms=5

Each node has a network namespace and a disk of its own. This process is the user's machine and the
S3 server. It needs root, iproute2, and Debian's vde-switch and vde-wirefilter, which add the delay.
"""

import argparse
import json
import logging
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from distributed_rl.runs.folder import Row, RunFolder

SUBNET = "10.77.0"
STORE = f"{SUBNET}.254"
RUN = ("--run_dir=runs/a", "--mirror=s3://runs/a")
SHORT = (
    *("--workers.count=2", "--workers.envs=32", "--replay.capacity=200000"),
    *("--replay.min_steps=6400", "--eval.period_steps=null", "--wandb.mode=disabled"),
    "--log_period_seconds=1",
)
WAIT_SECONDS = 900


def run(command: str) -> str:
    return subprocess.check_output(command.split(), text=True, stdin=subprocess.DEVNULL)


class Machine:
    """eth0 ─ cable ─ tap ─ (delay) ─ tap ─ switch, with the rate limited in each direction."""

    def __init__(self, number: int, scratch: Path, megabits: float, delay_ms: float) -> None:
        self.name, self.address = f"node{number}", f"{SUBNET}.{number}"
        self.disk, hub = scratch / self.name, scratch / f"hub{number}"
        self.disk.mkdir()
        (self.disk / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks for cloud metadata
        name, limit = self.name, f"root tbf rate {megabits}mbit burst 64kb latency 200ms"
        for command in (
            f"ip netns add {name}",
            f"ip link add {name}-cable type veth peer name eth0 netns {name}",
            f"ip link add {name}-bridge up type bridge",
            f"ip tuntap add {name}-near mode tap",
            f"ip tuntap add {name}-far mode tap",
            f"ip link set {name}-cable master {name}-bridge up",
            f"ip link set {name}-near master {name}-bridge up",
            f"ip link set {name}-far master switch up",
            f"ip -n {name} address add {self.address}/24 dev eth0",
            f"ip -n {name} link set eth0 up",
            f"ip -n {name} link set lo up",
            f"tc qdisc add dev {name}-cable {limit}",
            f"tc -n {name} qdisc add dev eth0 {limit}",
        ):
            run(command)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        switch = f"vde_switch --daemon --hub --tap {name}-near --sock {hub}"
        subprocess.run(switch.split(), check=True, stdin=subprocess.DEVNULL, **quiet)
        wire = f"wirefilter -v {hub}:tap://{name}-far -d {delay_ms}"
        self._wire = subprocess.Popen(wire.split(), stdin=subprocess.PIPE, **quiet)

    def start_ray(self, head: "Machine") -> None:
        role = ["--head", f"--dashboard-host={self.address}"]
        command = [
            *("ray", "start", "--num-cpus=1", "--object-store-memory=500000000"),
            f"--node-ip-address={self.address}",
            *(role if head is self else [f"--address={head.address}:6379"]),
        ]
        at_home = 'mount --bind "$0" /mnt && cd /mnt && exec "$@"'
        subprocess.run(
            ["ip", "netns", "exec", self.name, "sh", "-c", at_home, self.disk, *command],
            env=os.environ | {"HOME": "/mnt", "RAY_TMPDIR": "/mnt"},
            stdout=subprocess.DEVNULL,
            check=True,
        )

    def pull_cable(self) -> None:
        run(f"ip link set {self.name}-cable down")

    def power_off(self) -> None:
        while pids := run(f"ip netns pids {self.name}").split():
            subprocess.run(["kill", f"-{signal.SIGKILL.value}", *pids], stderr=subprocess.DEVNULL)


class Job:
    def __init__(self, head: Machine, log: Path, *arguments: str) -> None:
        self._folder, self.log = RunFolder(head.disk / "runs/a"), log
        command = ["drl", "submit", f"--address=http://{head.address}:8265", *RUN, *arguments]
        with log.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file)

    def until(self, condition: Callable[[Row], object]) -> Row:
        """The first new row of metrics that meets the condition."""
        deadline, seen = time.monotonic() + WAIT_SECONDS, self._folder.last_row()
        while (row := self._folder.last_row()) == seen or not condition(row):
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The job ended or stuck at {row}:\n{self.log.read_text()}")
            time.sleep(0.2)
        return row


def traffic(machines: list[Machine]) -> dict[str, int]:
    """Bytes so far, in whole Ethernet frames: what each machine sent, and what the store took."""
    counters = psutil.net_io_counters(pernic=True)
    sent = {f"from {each.name}": counters[f"{each.name}-near"].bytes_sent for each in machines}
    return sent | {"of which to the mirror": counters["switch"].bytes_recv}


def measure(options: argparse.Namespace, scratch: Path) -> None:
    def report(**facts: object) -> None:
        print(json.dumps(facts), flush=True)

    for command in (
        "mount -t tmpfs none /run",
        "ip link set lo up",
        "ip link add switch up address 02:00:00:00:00:01 type bridge",
        f"ip address add {STORE}/24 dev switch",
    ):
        run(command)
    bucket = start_store()
    link = (scratch, options.megabits, options.delay_ms)
    head, kept, cut, new_head = (Machine(number, *link) for number in range(1, 5))
    for machine in (machines := [head, kept, cut]):
        machine.start_ray(head)

    total = f"--total_steps={options.total_steps}"
    job = Job(head, scratch / "first.log", "apex", f"--games={options.game}", total, *SHORT)
    first, before = job.until(lambda row: row["updates"]), traffic(machines)
    last = job.until(lambda row: row["global_step"] >= first["global_step"] + options.steps)
    steps, after = last["global_step"] - first["global_step"], traffic(machines)
    each = {name: round((after[name] - before[name]) / steps) for name in after}
    in_all = sum(count for name, count in each.items() if name.startswith("from"))
    report(steps=steps, updates=last["updates"] - first["updates"], bytes_a_step=in_all, **each)

    cut.pull_cable()
    row = job.until(lambda row: row.get("restarts/worker") and row.get("restarts/shard"))
    row = job.until(lambda new: new["updates"] > row["updates"] and new["workers/count"] == 2)
    report(cut_off_at=last["global_step"], **{k: v for k, v in row.items() if is_count(k)})
    cut.power_off()

    index = bucket.Object("a/mirror.json")
    mirrored = index.e_tag
    job.until(lambda row: index.reload() or index.e_tag != mirrored)
    reached = job.until(lambda row: True)["global_step"]
    head.pull_cable()
    for machine in head, kept:
        machine.power_off()
    shutil.rmtree(head.disk)

    for machine in new_head, kept:
        machine.start_ray(new_head)
    resumed = Job(new_head, scratch / "second.log")
    status, log = resumed.process.wait(WAIT_SECONDS), resumed.log.read_text()
    if status:
        sys.exit(log)
    start, replay = (
        int(re.search(pattern, log)[1].replace(",", ""))
        for pattern in (r"Resuming at step ([\d,]+)", r"with ([\d,]+) steps of saved replay")
    )
    first_status = job.process.wait(WAIT_SECONDS)
    report(head_lost_at=reached, submit_status=first_status, resumed_at=start, replay_steps=replay)
    rows = RunFolder(new_head.disk / "runs/a").rows()
    history = [row["global_step"] for row in rows]
    counts = {key: value for key, value in rows[-1].items() if is_count(key)}
    report(status=status, one_history=history == sorted(set(history)), **counts)
    print(job.log.read_text(), log, sep="\n", file=sys.stderr)


def is_count(metric: str) -> bool:
    return metric in ("global_step", "updates", "replay/size") or metric.startswith("restarts/")


def start_store():
    import boto3
    from moto.server import ThreadedMotoServer

    ThreadedMotoServer(STORE, 9000, verbose=False).start()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    return boto3.resource("s3").create_bucket(Bucket="runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="breakout")
    parser.add_argument("--megabits", type=float, default=200, help="of each link, each way")
    parser.add_argument("--delay_ms", type=float, default=5, help="of each link, each way")
    parser.add_argument("--steps", type=int, default=64_000, help="over which bytes are counted")
    parser.add_argument("--total_steps", type=int, default=160_000)
    options = parser.parse_args()
    if missing := [name for name in ("tc", "vde_switch", "wirefilter") if not shutil.which(name)]:
        parser.error(f"{', '.join(missing)} must be installed")
    if os.getpid() != 1:  # in new namespaces no packet can leave, and every process ends with us
        apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        os.execvp(apart[0], [*apart, *sys.orig_argv])
    for name in [name for name in os.environ if re.match(r"AWS_|RAY_|\w+_proxy$", name, re.I)]:
        del os.environ[name]
    os.environ.update(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:1",
        RAY_worker_niceness="0",
        AWS_ENDPOINT_URL=f"http://{STORE}:9000",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    with tempfile.TemporaryDirectory(prefix="drl", ignore_cleanup_errors=True) as scratch:
        measure(options, Path(scratch))


if __name__ == "__main__":
    main()
