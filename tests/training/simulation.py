"""The real coordinator on a simulated fleet, under a seeded schedule of delays and faults.

    python -m tests.training.simulation 0 2000    # seeds 0 to 1,999
    python -m tests.training.simulation 1234      # replays one, and prints its log

The fleet keeps its own books of what each actor has really done, and checks the driver's counts
against them before every reply.
"""

import collections
import dataclasses
import heapq
import itertools
import logging
import math
import random
import sys

from distributed_rl.agent.learner import LearnerReport
from distributed_rl.agent.worker import TrainingEpisode, Unfinished, WorkerReport
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import Spec
from distributed_rl.errors import RunError
from distributed_rl.replay.shard import ShardStatus
from distributed_rl.runs.checkpoint import Counters
from distributed_rl.runs.saved_replay import Contents
from distributed_rl.runs.storage import Snapshot
from distributed_rl.training import layout
from distributed_rl.training.coordinator import Coordinator
from distributed_rl.training.fleet import Fault, Reply
from distributed_rl.training.nodes import Node
from distributed_rl.training.resume import Start

SPEC = Spec((1, 36, 36), stack=1, actions=2, atari=False)
DIED = Fault("died", "was lost (ActorDiedError)")
LOST_ARGUMENT = Fault("call", "lost an argument")
STALL_SECONDS = 900
UPDATE_SECONDS = 0.01


class DriverKilled(BaseException):
    pass


@dataclasses.dataclass
class Payload:
    """A large result. It is gone if its node is."""

    value: object
    node: str


@dataclasses.dataclass
class Disk:
    """What outlives a driver."""

    checkpoint: tuple = (Counters(), Snapshot(0))
    replay: tuple = ()
    has_gaps: bool = False
    segments: dict = dataclasses.field(default_factory=dict)
    milestones: list = dataclasses.field(default_factory=list)
    rollouts: itertools.count = dataclasses.field(default_factory=itertools.count)


class Process:
    """An actor, as the fleet sees it."""

    def __init__(self, actor):
        self.actor, self.node = actor, None
        self.inbox = collections.deque()
        self.busy = self.dead = self.frozen = False
        self.ring, self.steps, self.inserted = collections.OrderedDict(), 0, 0
        self.updates, self.weights, self.history, self.answered = 0, None, 0, 0.0


class Simulation:
    """A `Fleet`, and the run's `Outputs`. `history` stands for weights: it is a hash of all that
    went into an actor's state, in order."""

    def __init__(self, config, cores, seed=0, faults=(), mean_gap=20.0, disk=None):
        self.config, self.rng, self.disk = config, random.Random(seed), disk or Disk()
        self.faults, self.mean_gap = faults, mean_gap
        self.time, self.agenda, self.order = 0.0, [], itertools.count()
        self.names = (f"node-{number}" for number in itertools.count())
        self.live = {next(self.names): count for count in cores}
        self.free = dict(self.live)
        self.processes, self.unplaced, self.replies = {}, [], collections.deque()
        self.storage = Process(None)
        self.storage.node = "node-0"
        self.speed = {kind: 10 ** self.rng.uniform(-1, 1) for kind in ("collect", "train", "disk")}
        self.disk_is_full, self.signal, self.crash = False, None, lambda actor, method: None
        self.counted, self.injected, self.outstanding = set(), collections.Counter(), 0
        self.counted_steps, self.rows, self.oldest, self.held = 0, [], 0, []
        self.progress, self.progressed_at, self.paused = None, 0.0, 0.0
        self.saved_at, self.most_updates, self.replay_was_lost = 0.0, 0, False
        self.launch_seconds, self.is_launching = None, False  # of an autoscaler, if there is one
        self.unfinished_chance = 0.0  # that a worker answers before its segments are full

    def run(self):
        """The reason that it stopped."""
        self.first, snapshot = self.disk.checkpoint
        start = Start(self.config, None, self.first, [], snapshot)
        replay = Contents(self.disk.replay, max([-1, *self.disk.segments, *self.disk.replay]) + 1)
        self.layout = layout.plan(self.config, SPEC, self.nodes(), local=False)
        self.ring_length = math.ceil(self.layout.shard_capacity / self.config.segment_steps)
        self.driver = Coordinator(start, replay, SPEC, self.layout, self, self, began=0.0)
        if self.faults:
            self.after(self.rng.expovariate(1 / self.mean_gap), self.inject)
        reason = self.driver.run(lambda: self.signal)
        self.check_end(reason)
        return reason

    # The fleet.

    def now(self):
        return self.time

    def nodes(self):
        return [Node(name, cores, 0, 1e12) for name, cores in self.live.items()]

    def growth_limits(self):
        return None

    def is_adding_nodes(self):
        return self.is_launching

    def is_starting_actors(self):
        return False

    def start(self, actor):
        self.processes[actor] = process = Process(actor)
        self.unplaced.append(process)
        self.after(self.rng.uniform(0, 3), self.place)

    def send(self, call, arguments):
        process = self.storage if call.actor.kind == "storage" else self.processes[call.actor]
        self.outstanding += 1
        process.inbox.append((call, arguments))
        self.work(process)

    def kill(self, actor):
        self.end(self.processes.pop(actor))

    def receive(self, timeout):
        self.check()
        deadline = self.time + timeout
        while not self.replies and self.agenda and self.agenda[0][0] <= deadline:
            at, _, action = heapq.heappop(self.agenda)
            self.time = max(self.time, at)
            action()
        if not self.replies:
            self.time = max(self.time, deadline)
            return None
        self.outstanding -= 1
        reply, rollout = self.replies.popleft()
        if rollout and reply.call.actor.state != "dead":
            assert rollout.name not in self.counted, "a rollout went into replay twice"
            self.counted.add(rollout.name)
            self.counted_steps += rollout.steps
        return reply

    # The outputs.

    def log(self, row):
        assert not self.rows or row["global_step"] > self.rows[-1]["global_step"]
        assert self.driver._shards.ready or self.driver._supervisor._is_stopping
        self.rows.append(row)

    def saved(self):
        pass

    def reached(self, step):
        counters = self.disk.checkpoint[0]
        assert counters.steps == step
        self.disk.milestones.append((step, counters.updates))

    def finish(self, row, is_over, interrupted):
        if row:
            self.log(row)

    # The actors.

    def after(self, seconds, action):
        heapq.heappush(self.agenda, (self.time + seconds, next(self.order), action))

    def place(self):
        waiting, self.unplaced = self.unplaced, []
        for process in waiting:
            actor = process.actor
            fitting = (n for n in (actor.node, *self.free) if self.free.get(n, -1) >= actor.cpus)
            if not process.dead and (node := next(fitting, None)):
                process.node = node
                self.free[node] -= actor.cpus
                self.after(self.rng.uniform(0, 2), lambda process=process: self.boot(process))
                process.frozen = True
            elif not process.dead:
                self.unplaced.append(process)
        if self.unplaced and self.launch_seconds and not self.is_launching:
            self.is_launching = True
            self.after(self.launch_seconds, self.launched)

    def launched(self):
        self.is_launching = False
        self.join_node()

    def boot(self, process):
        process.frozen = False
        self.work(process)

    def end(self, process):
        if not process.dead and process.node in self.free:
            self.free[process.node] += process.actor.cpus
        process.dead = True
        self.work(process)

    def work(self, process):
        while process.dead and process.inbox:
            self.answer(process, Reply(process.inbox.popleft()[0], fault=DIED))
        if process.inbox and process.node and not (process.busy or process.frozen):
            process.busy = True
            call, arguments = process.inbox[0]
            seconds = self.duration(call, arguments)
            self.after(seconds, lambda: self.complete(process, seconds))

    def duration(self, call, arguments):
        seconds = self.rng.expovariate(200) * (300 if self.rng.random() < 0.005 else 1)
        if call.method == "collect":
            return seconds + self.speed["collect"] * self.rng.uniform(0.2, 0.4)
        if call.method == "train":
            return seconds + self.speed["train"] * UPDATE_SECONDS * arguments[1]
        return seconds * (self.speed["disk"] if call.actor.kind == "storage" else 1)

    def complete(self, process, seconds):
        process.busy = False
        if process.dead or process.frozen:
            return
        call, arguments = process.inbox.popleft()
        values = [each.value if isinstance(each, Payload) else each for each in arguments]
        if any(isinstance(each, Payload) and each.node not in self.live for each in arguments):
            self.answer(process, Reply(call, fault=LOST_ARGUMENT))
        elif fault := self.crash(call.actor, call.method):
            self.answer(process, Reply(call, fault=fault))
            if fault.kind == "died":
                self.end(process)
        else:
            result, payload = getattr(self, f"do_{call.method}")(process, *values)
            reply = Reply(call, result, Payload(payload, process.node), seconds)
            self.answer(process, reply, values[0] if call.method == "add" else None)
        self.work(process)

    def answer(self, process, reply, rollout=None):
        """One actor's replies keep their order; different actors' do not."""
        due = self.time + self.rng.expovariate(1000)
        process.answered = due = max(due, process.answered)
        self.after(
            due - self.time + 1e-9 * next(self.order), lambda: self.replies.append((reply, rollout))
        )

    def do_locate(self, process):
        return process.node, None

    def do_listen(self, process):
        return ("host", 1), None

    def do_build(self, process, *arguments):
        process.rng = random.Random(process.actor.seed.generate_state(1).item())
        process.history = hash(process.actor.seed.spawn_key)
        if process.actor.kind == "learner" and (snapshot := arguments[-1]).network:
            process.updates, process.history = snapshot.updates, snapshot.network["history"]
        return None, None

    def do_collect(self, process, epsilon, most, version, weights):
        if weights is not None:
            process.weights = (version, weights)
        assert process.weights[0] == version, "a worker was not sent the weights that it needs"
        if self.unfinished_chance and self.rng.random() < self.unfinished_chance:
            return Unfinished(len(epsilon)), None
        steps = min(most, len(epsilon) * self.config.segment_steps - process.rng.randrange(2))
        process.history = hash((process.history, process.weights, steps, float(epsilon[0])))
        count = math.ceil(steps / self.config.segment_steps)
        sizes = [
            min(self.config.segment_steps, steps - i * self.config.segment_steps)
            for i in range(count)
        ]
        episodes = [TrainingEpisode("game", process.history % 100, steps, 0.0)]
        report = WorkerReport(steps, count, episodes, float(epsilon[0]), version, 0.0)
        segments = [(size, hash((process.history, i))) for i, size in enumerate(sizes)]
        return report, Rollout(next(self.disk.rollouts), steps, segments)

    def do_add(self, process, rollout, numbers):
        return self.do_restore(process, rollout.segments, numbers)

    def do_restore(self, process, segments, numbers):
        for number, (size, _) in zip(numbers, segments, strict=True):
            assert number not in process.ring, "a segment went into a shard twice"
            process.ring[number] = size
            process.steps, process.inserted = process.steps + size, process.inserted + size
        while len(process.ring) > self.ring_length:
            process.steps -= process.ring.popitem(last=False)[1]
        process.history = hash((process.history, tuple(segments)))
        return self.status(process), None

    def status(self, process):
        steps = process.steps
        mass = steps * (1 + process.history % 7) if process.actor.kind == "shard" else steps
        return ShardStatus(steps, process.inserted, len(process.ring), mass)

    def do_sample(self, process, count, share):
        assert process.ring, "a draw from an empty shard"
        return None, (count, process.history)

    def do_set_errors(self, process, errors, part):
        process.history = hash((process.history, errors[part]))
        return self.status(process), None

    def do_train(self, process, threads, updates):
        assert process.ring, "an update on an empty replay"
        return self.learn(process, updates, threads), None

    def do_train_on(self, process, threads, *parts):
        samples = sum(count for count, _ in parts) * self.config.learner.count
        assert samples % self.config.learner.batch_size == 0
        report = self.learn(process, samples // self.config.learner.batch_size, (threads, parts))
        return report, [hash((process.history, part)) for part in parts]

    def learn(self, process, updates, inputs):
        process.updates += updates
        process.history = hash((process.history, updates, inputs))
        assert process.updates <= self.earned(), "updates beyond the replay ratio"
        return LearnerReport(0.1, 0.1, 0.1, {})

    def do_weights(self, process):
        return process.updates, process.history

    def do_snapshot(self, process):
        return None, Snapshot(process.updates, {"history": process.history}, {"adam": 0})

    def do_priorities(self, process):
        return None, list(process.ring)

    def do_append_replay(self, process, rollout, numbers, oldest):
        assert not self.disk.segments.keys() & set(numbers), "a number was used twice"
        self.disk.segments.update(zip(numbers, rollout.segments, strict=True))
        self.oldest = oldest
        return None, None

    def do_hold_replay(self, process, numbers):
        self.held = numbers
        return None, None

    def do_read_replay(self, process, numbers):
        assert min(numbers) >= self.oldest, "a segment was let go while in replay"
        found = [number for number in numbers if number in self.disk.segments]
        return ([self.disk.segments[number] for number in found], found) if found else None, None

    def do_keep(self, process, snapshot, counters, *priorities):
        if counters is None:
            return (snapshot, None), None
        assert counters.updates == snapshot.updates, "a checkpoint's counters are not its weights'"
        if not self.disk.has_gaps:  # else a refilled shard evicts later than the driver reckons
            assert set().union(*priorities) <= set(self.held), "replay is not the checkpoint's"
        if self.disk_is_full:
            return (snapshot, "No space left on device"), None
        self.disk.checkpoint, self.saved_at = (counters, snapshot), self.time
        self.disk.replay = self.held if self.config.checkpoint.save_replay else ()
        return (snapshot, None), None

    # The faults.

    def inject(self):
        fault = self.rng.choice(self.faults)
        self.injected[fault] += 1
        getattr(self, fault)()
        self.after(1 + self.rng.expovariate(1 / self.mean_gap), self.inject)

    def victim(self):
        kind = self.rng.choice(["worker", "shard", "learner"])
        running = [p for p in self.processes.values() if p.actor.kind == kind and p.node]
        return self.rng.choice(running) if running else None

    def kill_actor(self):
        if process := self.victim():
            self.end(process)

    def freeze_actor(self):
        if process := self.victim():
            process.frozen = True
            if self.rng.random() < 0.7:
                self.after(self.rng.uniform(0, 40), lambda: self.boot(process))

    def kill_node(self):
        """Any but the driver's. Another like it joins soon."""
        if len(self.live) > 1:
            node = self.rng.choice(list(self.live)[1:])
            cores = self.live.pop(node)
            del self.free[node]
            self.disk.has_gaps = True  # it may hold rollouts that storage has yet to fetch
            for process in list(self.processes.values()):
                if process.node == node:
                    self.end(process)
            self.after(self.rng.uniform(0, 30), lambda: self.join_node(cores))

    def join_node(self, cores=2):
        name = next(self.names)
        self.live[name] = self.free[name] = cores
        self.place()

    def pause_everything(self, seconds=None):
        seconds = seconds or self.rng.choice([5, 150, 4000])
        self.agenda = [(at + seconds, order, action) for at, order, action in self.agenda]
        self.time, self.paused = self.time + seconds, self.paused + seconds

    def pause_driver(self):
        """The actors go on, and their replies pile up."""
        self.time += (seconds := self.rng.choice([5, 150]))
        self.paused += seconds

    def fill_disk(self, seconds=None):
        self.disk_is_full = True
        self.after(seconds or self.rng.uniform(0, 50), lambda: setattr(self, "disk_is_full", False))

    def terminate(self):
        self.signal = "SIGTERM"

    def kill_driver(self):
        raise DriverKilled

    # What must always hold.

    def earned(self):
        """The most updates that the steps in replay can have earned."""
        return updates_earned(self.config, self.first.steps + self.counted_steps)

    def check(self):
        driver = self.driver
        limiter, workers = driver._limiter, driver._workers
        stored = limiter.steps + sum(each.report.steps for each in driver._shards.unreported)
        assert stored == self.first.steps + self.counted_steps, "steps are miscounted"
        assert limiter.steps + limiter.reserved_steps <= self.config.total_steps
        assert limiter.updates <= self.earned()

        round_steps = len(workers.plans) * len(workers.plans[0].games) * self.config.segment_steps
        self.most_updates = max(self.most_updates, limiter.updates)
        # Updates that were made once, and lost, are no lead of the workers'.
        lead = (
            limiter.pending_steps - (self.most_updates - limiter.updates) * limiter.steps_per_update
        )
        lead += limiter.reserved_steps - self.first.pending_steps
        self.replay_was_lost |= bool(limiter.warm_up_steps and limiter.pending_steps)
        if driver._shards.can_draw and self.config.learner.count == 1 and not self.replay_was_lost:
            assert lead <= 3.5 * round_steps + 2 * limiter.steps_per_update, "workers ran ahead"
        assert self.outstanding <= 8 * len(workers.plans) + 60, "calls pile up"
        assert len(driver._shards.waiting) <= 3 * len(workers.plans) + 2, "rollouts pile up"

        awake = self.time - self.paused
        if (progress := (limiter.steps, limiter.updates)) != self.progress:
            self.progress, self.progressed_at = progress, awake
        assert awake - self.progressed_at < STALL_SECONDS, "the run has stalled"

    def check_end(self, reason):
        counters, saved = self.driver.counters(), self.disk.checkpoint[0]
        assert (saved.steps, saved.updates) == (counters.steps, counters.updates), "work was lost"
        if reason == "total_steps":
            assert saved.steps == self.config.total_steps
            assert saved.updates and saved.is_complete(self.config), "success with updates due"


Rollout = collections.namedtuple("Rollout", "name steps segments")


def updates_earned(config, steps):
    samples = (steps - config.replay.min_steps) * config.replay.samples_per_step
    return max(0, math.floor(samples / config.learner.batch_size + 1e-9))


def random_settings(rng):
    """A run of some dozens of rounds, and the cores of each node."""
    workers = rng.choice([1, 1, 2, 2, 3, 5, 8, 20] * 25 + [100] * 4 + [1000])
    envs, slots = rng.choice([1, 2, 4]), rng.choice([2, 8])
    round_steps = workers * envs * slots
    learners = rng.choice([1, 1, 1, 2, 3])
    rounds = rng.randrange(20, 90) if workers < 100 else rng.randrange(5, 8)
    capacity = max(round_steps * rng.choice([6, 20]), 24 * envs * slots)
    min_steps = rng.choice([0, round_steps // 2, 2 * round_steps])
    settings = {
        "games": "CartPole-v1",
        "total_steps": round_steps * rounds + rng.randrange(round_steps),
        "deterministic": rng.random() < 0.25,
        "workers": {"count": workers, "envs": envs, "weights_period_updates": rng.choice([1, 16])},
        "learner": {"count": learners, "batch_size": 6},
        "replay": {
            "segment_steps": slots,
            "capacity": capacity,
            "min_steps": min_steps,
            "samples_per_step": round(6 * rng.choice([0.4, 3, 25]) / round_steps, 6),
            "placement": rng.choice(["learner", "actors"]),
            "priority_exponent": rng.choice([0, 0.5]),
        },
        "checkpoint.save_replay": rng.random() < 0.85,
        "checkpoint.period_minutes": rng.choice([0.75, 0.05]),
        "checkpoint.period_steps": rng.choice([None, round_steps * 7 // 2]),
    }
    if settings["replay"]["placement"] == "actors":
        settings["replay"]["shards"] = learners + rng.choice([0, 1, 3])
    if workers < 20 and rng.random() < 0.2:
        settings["workers"]["count"] = None  # it then follows the cluster's size
    cores = max(2, math.ceil(workers / 3) + 1)
    return load(Config, [settings]), [cores] * (4 if workers > 1 else rng.choice([1, 2]))


FAULTS = [
    *["kill_actor"] * 4,
    *("freeze_actor", "kill_node", "join_node", "pause_everything", "pause_driver", "fill_disk"),
    *("terminate", "kill_driver"),
]


def simulate(seed):
    """One random run to its end, through as many drivers as it takes. Returns the last."""
    rng = random.Random(seed)
    config, cores = random_settings(rng)
    faults, gap = rng.sample(FAULTS, rng.randrange(len(FAULTS) + 1)), rng.choice([2, 6, 20])
    if seed % 5 == 0 and not config.deterministic and (config.workers.count or 0) < 20:
        config = load(Config, [config, {"cluster.autoscale_workers": 24}])
    disk, injected = Disk(), collections.Counter()
    for life in itertools.count():
        simulation = Simulation(config, cores, rng.random(), faults if life < 4 else (), gap, disk)
        simulation.launch_seconds = 20 if config.cluster.autoscale_workers else None
        simulation.unfinished_chance = 0.3 * (seed % 4 == 3)
        try:
            reason = simulation.run()
        except DriverKilled:
            reason = None
        except RunError as error:
            reason = None
            if "reached total_steps" in str(error) and not config.checkpoint.save_replay:
                return injected  # replay was lost, unsaved, too near the end
            # It may give up only on faults that came too thick, and says which.
            assert simulation.injected.total() >= 3 or "still due" in str(error), error
            assert any(cause in str(error) for cause in EXCUSES), error
            injected["gave up"] += 1
        injected += simulation.injected
        if reason == "total_steps" or disk.checkpoint[0].is_complete(config):
            break
        assert life < 5, "a run without faults did not finish"
    is_whole = config.checkpoint.save_replay and not disk.has_gaps
    if is_whole:
        final = disk.checkpoint[0]
        assert final.updates == updates_earned(config, config.total_steps), (
            "the replay ratio is not exact"
        )
    return injected


EXCUSES = ("with no progress between", "cannot save the run", "found room", "still due")


if __name__ == "__main__":
    first, *stop = map(int, sys.argv[1:])
    logging.basicConfig(level=logging.ERROR if stop else logging.INFO)
    total = collections.Counter()
    for seed in range(first, stop[0] if stop else first + 1):
        try:
            total += simulate(seed)
        except Exception:
            print(f"Seed {seed} fails.")
            raise
    print(dict(total))
