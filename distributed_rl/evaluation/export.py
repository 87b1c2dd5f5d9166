"""`export`: writes a policy's torch module as an ONNX model, once it has proved to agree."""

import contextlib
import importlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distributed_rl.config.evaluation import ExportConfig
from distributed_rl.config.loading import load
from distributed_rl.envs.game_view import GameView, view_of
from distributed_rl.envs.observations import MASK_KEY
from distributed_rl.errors import NO_ROOM, InputError, RunError, one_line
from distributed_rl.evaluation.policy import Policy
from distributed_rl.evaluation.selection import select_game
from distributed_rl.evaluation.trial_play import play_trial
from distributed_rl.runs import checkpoint as checkpoints
from distributed_rl.runs import files
from distributed_rl.runs.checkpoint import Arrays, Checkpoint
from distributed_rl.runs.lookup import find_checkpoint

OPSET = 18
CHECKED_STEPS = 16
TRACED_BATCH = 3  # the model is checked at other sizes, so one that is fixed to this size fails
TOLERANCE = 1e-3  # relative to the largest Q-value
ATOM_TOLERANCE = 1e-5  # relative to the largest atom, whose rounding a small mean still carries


def export(checkpoint: str | Path, onnx: str | Path, game: Any = None) -> dict[str, Any]:
    """Does what `drl export` does. Returns the file's path, and its inputs and outputs."""
    config = load(ExportConfig, [{"onnx": onnx and str(onnx), "game": game}])
    if not config.onnx:
        raise InputError("name the file to write, as in --onnx=policy.onnx")
    path = Path(config.onnx).expanduser().absolute()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"onnx={path}: name an .onnx file")
    _check_installed()
    saved = checkpoints.read(find_checkpoint(checkpoint))
    if not config.game and len(saved.config.games) > 1:
        raise InputError("this checkpoint plays several games; say which, with --game")
    game = select_game(config.game or saved.config.games[0], saved)

    exporter = OnnxExporter(saved, game)
    model, difference = exporter.checked_model()
    try:
        with files.atomic(path) as scratch:
            scratch.write_bytes(model)
    except OSError as error:
        kind = RunError if error.errno in NO_ROOM else InputError
        raise kind(f"cannot write {path}: {error.strerror}") from None
    checks = {"checked_steps": CHECKED_STEPS, "largest_difference": difference}
    return {"onnx": str(path), "bytes": len(model)} | exporter.describe() | checks


def _check_installed() -> None:
    for package in "onnx", "onnxruntime":
        try:
            importlib.import_module(package)
        except ImportError:
            raise InputError(
                f"export needs {package}: pip install 'distributed-rl[onnx]'"
            ) from None


class NamedInputs(nn.Module):
    """The policy's module, with a flat list of arguments as ONNX has."""

    def __init__(self, policy: nn.Module, view: GameView, names: list[str]) -> None:
        super().__init__()
        self.policy = policy
        self._view = view
        self._names = names

    def forward(self, *inputs: Tensor) -> Any:
        given = dict(zip(self._names, inputs, strict=True))
        observation = _observation(self._view, given)
        others = {name: given[name] for name in given if not name.startswith("observation")}
        return self.policy(observation, **others)


class OnnxExporter:
    def __init__(self, saved: Checkpoint, game: str) -> None:
        self._saved = saved
        self._game = game
        self._view = view_of(game, saved.config.env, saved.spec)
        self._policy = Policy(saved, game)
        trial = play_trial(game, saved.config.env, saved.spec, self._view, CHECKED_STEPS)
        self._inputs = {_input_name(path): array for path, array in trial.observation.items()}
        self._outputs = {"q_values": np.zeros((1, len(self._view.actions)), np.float32)}
        if trial.action_mask is not None:
            self._inputs[MASK_KEY] = trial.action_mask
        state_shape = self._policy.module.state_shape
        if state_shape:
            self._inputs["state"] = np.zeros((CHECKED_STEPS, *state_shape), np.float32)
            self._inputs["previous_action"] = np.zeros(CHECKED_STEPS, np.int64)
            self._inputs["previous_reward"] = np.linspace(-5, 5, CHECKED_STEPS, dtype=np.float32)
            self._inputs["episode_start"] = np.ones(CHECKED_STEPS, bool)
            self._outputs["next_state"] = self._inputs["state"]

    def describe(self) -> dict[str, Any]:
        return {
            "game": self._game,
            "step": self._saved.counters.steps,
            "actions": np.array(self._view.actions.choices).tolist(),
            "inputs": _signature(self._inputs),
            "outputs": _signature(self._outputs),
        }

    def checked_model(self) -> tuple[bytes, float]:
        """The file's contents, and the most that its Q-values differ from the policy's.

        Torch's tracer is several times as quick as `torch.export`, which can convert more kinds of
        a user's own trunk. So that is the second try.
        """
        for dynamo in False, True:
            try:
                with _quiet():
                    model = self._finished(self._converted(dynamo))
                    return model, self._largest_difference(model)
            except Exception as error:  # the exporters and onnxruntime each have their own
                failure = error
        if isinstance(failure, ImportError):
            raise InputError(f"export needs {failure.name}: pip install 'distributed-rl[onnx]'")
        reason = one_line(failure.__cause__ or failure)
        network = self._saved.config.network
        if network.own_trunk:
            raise InputError(f"cannot export network.trunk={network.trunk}: {reason:.300}")
        raise RunError(f"cannot export this network: {reason:.300}") from failure

    def _converted(self, dynamo: bool) -> Any:
        import onnx

        module = NamedInputs(self._policy.module, self._view, list(self._inputs)).eval()
        example = tuple(torch.tensor(array[:TRACED_BATCH]) for array in self._inputs.values())
        options: dict[str, Any] = {
            "input_names": list(self._inputs),
            "output_names": list(self._outputs),
            "opset_version": OPSET,
            "dynamo": dynamo,
        }
        if dynamo:
            sizes = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
            program = torch.onnx.export(module, example, dynamic_shapes=(sizes,), **options)
            assert program is not None
            return program.model_proto
        # A branch on the data would be traced one way only, and the check might not take the other.
        warnings.filterwarnings("error", category=torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", module=r"distributed_rl\.|torch\.")
        axes = {name: {0: "batch"} for name in self._inputs | self._outputs}
        file: Any = io.BytesIO()
        torch.onnx.export(module, example, file, dynamic_axes=axes, **options)
        return onnx.load_from_string(file.getvalue())

    def _finished(self, model: Any) -> bytes:
        """Declares every shape, gives the mask its default, and says what the model is of."""
        import onnx

        graph = model.graph
        for declared, arrays in (graph.input, self._inputs), (graph.output, self._outputs):
            del declared[:]
            for name, array in arrays.items():
                kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                shape = ["batch", *array.shape[1:]]
                declared.append(onnx.helper.make_tensor_value_info(name, kind, shape))
        if MASK_KEY in self._inputs:
            every_action = np.ones_like(self._inputs[MASK_KEY][:1])
            graph.initializer.append(onnx.numpy_helper.from_array(every_action, MASK_KEY))
        del graph.value_info[:]
        for node in graph.node:  # their stack traces name the user's folders
            node.ClearField("metadata_props")
            node.ClearField("doc_string")
        facts = self.describe()
        texts = {key: json.dumps(facts[key]) for key in ("step", "actions")}
        onnx.helper.set_model_props(model, {"game": self._game} | texts)
        data = model.SerializeToString()
        onnx.checker.check_model(data)
        return data

    def _largest_difference(self, model: bytes) -> float:
        """Raises `ValueError` unless the model agrees with the policy, alone and in a batch."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        # Each is [calls, batch], and with memory a call goes on from the one before. For larger
        # batches of images, the policy would first spend seconds compiling its search for patches.
        rows = np.arange(CHECKED_STEPS)
        episodes = [rows.reshape(2, -1).T, rows[:2, None]]
        differences = []
        for calls in episodes:
            self._policy.reset()
            carried: Arrays = {}
            for picked in calls:
                inputs = {name: array[picked] for name, array in self._inputs.items()} | carried
                expected = self._policy.q_values(
                    _observation(self._view, inputs),
                    action_mask=inputs.get(MASK_KEY),
                    reward=inputs.get("previous_reward"),
                )
                q_values, *state = session.run(None, inputs)
                differences.append(self._difference(q_values, expected))
                if state:
                    carried["state"] = state[0]
                    carried["previous_action"] = expected.argmax(1)
                    carried["episode_start"] = np.zeros(len(picked), bool)
        return max(differences)

    def _difference(self, found: np.ndarray, expected: np.ndarray) -> float:
        is_legal = ~np.isneginf(expected)
        if found.shape != expected.shape or not np.isneginf(found[~is_legal]).all():
            raise ValueError("the model's actions are not the policy's")
        difference = float(np.abs(found[is_legal] - expected[is_legal]).max())
        allowed = TOLERANCE * max(np.abs(expected[is_legal]).max(), 0.1)
        network = self._policy.module.network
        if network.settings.has_atoms:
            allowed += ATOM_TOLERANCE * float(network.to_returns(network.atoms).abs().max())
        if not difference <= allowed:
            raise ValueError(f"the model's Q-values differ from the policy's by {difference:.2g}")
        return difference


def _input_name(path: tuple[str | int, ...]) -> str:
    return ".".join(map(str, ["observation", *path]))


def _observation(view: GameView, inputs: dict[str, Any]) -> Any:
    return view.encoder.nest({path: inputs[_input_name(path)] for path in view.array_spaces()})


def _signature(arrays: Arrays) -> dict[str, dict[str, Any]]:
    return {
        name: {"dtype": array.dtype.name, "shape": ["batch", *array.shape[1:]]}
        for name, array in arrays.items()
    }


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Torch's exporters print, warn and log as they go."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled)
