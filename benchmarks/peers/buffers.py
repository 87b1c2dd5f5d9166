"""Time a peer's prioritized replay buffer as one Ray actor, full of Pong steps.

The driver sends chunks of 512 steps, then fetches batches of 256 and writes their priorities back,
with two calls in flight. Chunks are encoded before the clock starts.

Tried for TorchRL: a stored window of five frames a step inserts six times slower than single
frames, and a million such steps take 35 GB. Its first run compiles C++ (g++, about 40 s).
RLlib needs compression: a million plain stacks take 28 GB.
"""

import argparse
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from harness import private_ray, report

CHUNK_STEPS = 512
BATCH_SIZE = 256
CALLS_IN_FLIGHT = 2
STACK = 4
ALPHA, BETA = 0.5, 0.4

Arrays = dict[str, np.ndarray]


def load_torchrl_trees() -> None:
    """Build TorchRL's C++ priority trees from the sources in its wheel, once for this environment.

    The wheel's own binary loads only under the torch release that it was built with.
    """
    from torch.utils.cpp_extension import load

    sources = Path(str(distribution("torchrl").locate_file("torchrl/csrc")))
    os.environ["TORCH_EXTENSIONS_DIR"] = str(Path(sys.prefix, "torch_extensions"))
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja
    files = sorted(map(str, sources.glob("*.cpp")))
    sys.modules["torchrl._torchrl"] = load("_torchrl", files, extra_cflags=["-O3"])


class TorchRLBuffer:
    """Each frame once; a sample is a window of five frames that holds both stacks."""

    name, package = "TorchRL", "torchrl"
    layout = "LazyTensorStorage of single frames, PrioritizedSampler, Sequence sample unit"

    def __init__(self, capacity: int) -> None:
        load_torchrl_trees()
        from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, Sequence

        self.buffer = ReplayBuffer(
            storage=LazyTensorStorage(capacity),
            sampler=PrioritizedSampler(capacity, ALPHA, BETA),
            sample_unit=Sequence(1, "include_reset", None, burn_in=STACK - 1, bootstrap=1),
            batch_size=BATCH_SIZE,
        )

    @staticmethod
    def encode(steps: Arrays) -> Arrays:
        chunk = {key: steps[key] for key in ("action", "reward", "done")}
        # Torch gathers element by element, so eight pixels go in each.
        frames = steps["stack"][:-1, -1].reshape(CHUNK_STEPS, -1).copy()
        return chunk | {"frame": frames.view(np.int64)}

    def insert(self, chunk: Arrays) -> None:
        from tensordict import TensorDict

        self.buffer.extend(TensorDict(chunk, batch_size=[CHUNK_STEPS]))

    def sample(self) -> Arrays:
        records, info = self.buffer.sample(return_info=True)
        windows = records.reshape(BATCH_SIZE, STACK + 1)
        batch = {key: windows[key][:, STACK - 1] for key in ("action", "reward", "done")}
        batch["frames"] = windows["frame"]
        batch["index"] = info["anchor_index"][:: STACK + 1]
        batch["weight"] = info["priority_weight"][:: STACK + 1]
        return {key: value.numpy() for key, value in batch.items()}

    @staticmethod
    def stacks(batch: Arrays) -> tuple[np.ndarray, np.ndarray]:
        frames = batch["frames"].view(np.uint8).reshape(BATCH_SIZE, STACK + 1, 84, 84)
        return frames[:, :-1], frames[:, 1:]

    def update(self, index: np.ndarray, priorities: np.ndarray) -> None:
        self.buffer.update_priority(index.copy(), priorities.astype(np.float32))


class RLlibBuffer:
    """Episodes of whole stacks: the prioritized buffer cannot stack single frames."""

    name, package = "RLlib", "ray"
    layout = "PrioritizedEpisodeReplayBuffer of LZ4-packed stacks"

    def __init__(self, capacity: int) -> None:
        from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer

        self.buffer = PrioritizedEpisodeReplayBuffer(capacity, alpha=ALPHA)

    @staticmethod
    def encode(steps: Arrays) -> dict[str, list[Any]]:
        from ray.rllib.utils.compression import pack

        return {
            "observations": [pack(stack) for stack in steps["stack"]],
            "actions": steps["action"].tolist(),
            "rewards": steps["reward"].tolist(),
        }

    def insert(self, chunk: dict[str, list[Any]]) -> None:
        from ray.rllib.env.single_agent_episode import SingleAgentEpisode

        self.buffer.add(SingleAgentEpisode(**chunk, len_lookback_buffer=0))

    def sample(self) -> Arrays:
        from ray.rllib.utils.compression import unpack

        steps = self.buffer.sample(BATCH_SIZE, beta=BETA)
        return {
            "observation": np.stack([unpack(step.observations[0]) for step in steps]),
            "next_observation": np.stack([unpack(step.observations[1]) for step in steps]),
            "action": np.array([step.actions[0] for step in steps]),
            "reward": np.array([step.rewards[0] for step in steps]),
            "done": np.array([step.is_terminated for step in steps]),
            "weight": np.array([step.extra_model_outputs["weights"][0] for step in steps]),
            "index": np.array(self.buffer._last_sampled_indices),
        }

    @staticmethod
    def stacks(batch: Arrays) -> tuple[np.ndarray, np.ndarray]:
        return batch["observation"], batch["next_observation"]

    def update(self, index: np.ndarray, priorities: np.ndarray) -> None:
        # The buffer remembers only its latest batch, and two are in flight.
        self.buffer._last_sampled_indices = index.tolist()
        self.buffer.update_priorities(priorities.tolist())


LIBRARIES: dict[str, Any] = {"torchrl": TorchRLBuffer, "rllib": RLlibBuffer}


def play_pong() -> Arrays:
    """One chunk of random play, so that compression sees real frames."""
    env = AtariVectorEnv("pong", 1, repeat_action_probability=0.25)
    actions = np.random.default_rng(0).integers(6, size=CHUNK_STEPS)
    first = env.reset(seed=0)[0]
    stacks, rewards, done, _, _ = zip(*(env.step(one) for one in actions[:, None]), strict=True)
    return {
        "stack": np.concatenate([first, *stacks]),
        "action": actions,
        "reward": np.concatenate(rewards).astype(np.float32),
        "done": np.concatenate(done),
    }


def calls_per_second(
    call: Callable[[], Any], receive: Callable[[Any], None], seconds: float
) -> float:
    """Keep calls in flight for `seconds`, and pass each one's reference to `receive`."""
    start = time.perf_counter()
    pending = deque(call() for _ in range(CALLS_IN_FLIGHT))
    finished = 0
    while pending:
        receive(pending.popleft())
        finished += 1
        if time.perf_counter() - start < seconds:
            pending.append(call())
    return finished / (time.perf_counter() - start)


def time_buffer(library: Any, capacity: int, seconds: float) -> dict[str, float]:
    import ray

    actor = ray.remote(library).remote(capacity)
    chunk = library.encode(play_pong())
    stored = ray.put(chunk)
    ray.get([actor.insert.remote(stored) for _ in range(capacity // CHUNK_STEPS + 1)])
    random = np.random.default_rng(0)
    writes = []

    def receive_batch(reference: Any) -> None:
        batch = ray.get(reference)
        for stacks in library.stacks(batch):
            assert stacks.shape == (BATCH_SIZE, STACK, 84, 84) and stacks.dtype == np.uint8
        writes.append(actor.update.remote(batch["index"], random.uniform(0.01, 1, BATCH_SIZE)))

    def rate(call: Callable[[], Any], receive: Callable[[Any], None]) -> float:
        calls_per_second(call, receive, seconds=0.5)  # warm-up
        return calls_per_second(call, receive, seconds)

    inserts = rate(lambda: actor.insert.remote(chunk), ray.get)
    batches = rate(actor.sample.remote, receive_batch)
    ray.get(writes)  # raises if a priority update failed
    return {
        "insert_steps_per_second": inserts * CHUNK_STEPS,
        "samples_per_second": batches * BATCH_SIZE,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--library", choices=LIBRARIES, required=True)
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=5, help="for each of the two figures")
    flags = parser.parse_args()
    library = LIBRARIES[flags.library]
    with private_ray():
        figures = time_buffer(library, flags.capacity, flags.seconds)
    settings = {"layout": library.layout, "chunk_steps": CHUNK_STEPS, "batch_size": BATCH_SIZE}
    report(library.name, library.package, {"capacity": flags.capacity} | figures, settings)


if __name__ == "__main__":
    main()
