"""Stacks defaults, presets, YAML files and flags into checked settings.

Everything is first flattened to dotted keys, so that stacking is a dictionary update.
"""

import functools
import json
import os
import re
from collections.abc import Collection, Container, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import pydantic
import yaml
from pydantic.fields import FieldInfo

from distributed_rl.config import migration
from distributed_rl.config import values as untyped
from distributed_rl.config.fields import Role, Section
from distributed_rl.errors import InputError, unknown

MAX_FILE_BYTES = 1_000_000
MISPLACED_NO_BREAK_SPACE = re.compile(rb"^ *(-|[\w.]+:)?\xc2\xa0", re.MULTILINE)
"""As text that was copied from a web page has them."""
KWARGS = "env.kwargs"
"""Any name may follow it, as in `env.kwargs.size`, and each stacks like a setting of its own."""
WRAPPERS = "env.wrappers"
BASE = "extends"
"""In a file, the name of a preset that its settings go on top of."""
OTHER_NAMES = {
    **dict.fromkeys(["env", "env_id"], "games"),
    **dict.fromkeys(["steps", "timesteps", "total_timesteps"], "total_steps"),
    **dict.fromkeys(["n_envs", "num_envs"], "workers.envs"),
    **dict.fromkeys(["num_workers", "num_env_runners"], "workers.count"),
    **dict.fromkeys(["train_freq", "gradient_steps", "replay_ratio"], "replay.samples_per_step"),
    "learning_rate": "learner.lr",
    "discount": "learner.gamma",
    "buffer_size": "replay.capacity",
    "learning_starts": "replay.min_steps",
    "target_update_interval": "learner.target_period_updates",
    "exploration_fraction": "exploration.anneal_steps",
    "exploration_final_eps": "exploration.end",
}
"""What other libraries call our settings. They are only suggested, since units may differ."""

_PACKAGE = Path(__file__).parents[1]
# A wheel has the presets inside the package; a checkout has them beside it.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

Model = TypeVar("Model", bound=Section)
Source = str | os.PathLike[str] | Mapping[str, Any] | Section
"""A preset's name, a YAML file, a dictionary (nested, or with dotted keys) or whole settings."""


def load(model: type[Model], sources: Iterable[Source], presets: Path = PRESETS) -> Model:
    """The settings that result from applying `sources` to the defaults, left to right."""
    return build(model, stack(model, sources, presets))


def stack(
    model: type[Section], sources: Iterable[Source], presets: Path = PRESETS
) -> dict[str, Any]:
    """What `sources` set, under dotted keys, with the values not yet checked."""
    values: dict[str, Any] = {}
    for source in sources:
        if isinstance(source, Section):
            values |= flatten(source.model_dump())
        elif isinstance(source, Mapping):
            values |= flatten(source)
        else:
            read = read_file(model, find(source, presets))
            if not read and not is_preset(source, presets):
                raise InputError(f"{source} holds no settings")
            base = [read.pop(BASE)] if BASE in read else []
            values |= stack(model, [_preset(name, presets) for name in base], presets) | read
    known = fields(model)
    for key in values:
        if not is_known(key, known):
            raise unknown_setting(key, known)
    return values


def unknown_setting(key: str, known: Collection[str]) -> InputError:
    ours = OTHER_NAMES.get(key.rpartition(".")[2])
    if ours in known:
        return InputError(f"unknown setting {key!r}; did you mean {ours!r}?")
    groups = {name.partition(".")[0]: None for name in known if "." in name}
    return unknown("setting", key, [*known, *(group for group in groups if group != key)])


def is_known(key: str, known: Container[str]) -> bool:
    return key in known or (key.startswith(f"{KWARGS}.") and KWARGS in known)


def is_untyped(key: str) -> bool:
    """Whether its value is any JSON, as `config/values.py` reads it."""
    return key in (KWARGS, WRAPPERS) or key.startswith(f"{KWARGS}.")


def is_preset(source: Source, presets: Path = PRESETS) -> bool:
    is_file = isinstance(source, str | os.PathLike)
    return is_file and find(cast(str, source), presets).resolve().parent == presets.resolve()


def build(model: type[Model], values: Mapping[str, Any]) -> Model:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        level = nested
        for section in sections:
            inner = level.get(section)
            level[section] = dict(inner) if isinstance(inner, dict) else {}
            level = level[section]
        level[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        return model.model_validate(nested)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "value_error":
            raise InputError(str(first["ctx"]["error"])) from None
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        given = "" if first["type"] == "missing" else f"={first['input']!r:.80}"
        raise InputError(f"{key}{given}: {first['msg'][0].lower()}{first['msg'][1:]}") from None


def to_yaml(settings: Section) -> str:
    stored = settings.model_dump(mode="json")
    return yaml.dump(stored, Dumper=untyped.Dumper, sort_keys=False, allow_unicode=True)


def to_flags(values: Mapping[str, Any]) -> list[str]:
    """Dotted keys and their values as arguments for another `drl` process."""
    return [f"--{key}={_as_flag(key, value)}" for key, value in values.items()]


def _as_flag(key: str, value: Any) -> str:
    if is_untyped(key):
        return json.dumps(value, ensure_ascii=False)
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def fields(model: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    """Every setting of a model, by dotted key."""
    found: dict[str, FieldInfo] = {}
    for name, field in model.model_fields.items():
        if isinstance(field.default, Section):
            found |= fields(type(field.default), f"{prefix}{name}.")
        else:
            found[prefix + name] = field
    return found


@functools.cache
def tagged(model: type[Section], *roles: Role) -> frozenset[str]:
    """The dotted keys of the settings that have one of these roles, or whose section has."""
    every = model.model_fields | fields(model)
    marked = {key for key, field in every.items() if any(role in field.metadata for role in roles)}
    return frozenset(key for key in fields(model) if {key, key.partition(".")[0]} & marked)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not _is_one_value(key, value):
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def _is_one_value(key: str, mapping: Mapping[Any, Any]) -> bool:
    """Whether it is a wrapper, or an argument that dotted keys could not put together again."""
    has_plain_names = mapping and all(isinstance(n, str) and "." not in n for n in mapping)
    return key == WRAPPERS or (key.startswith(f"{KWARGS}.") and not has_plain_names)


def find(source: str | os.PathLike[str], presets: Path = PRESETS) -> Path:
    """The file that a preset's name or a path stands for."""
    by_name = presets_by_name(presets)
    if source in by_name:
        return by_name[str(source)]
    path = Path(source).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a config file; to resume, use --run_dir={path}")
    if path.exists() or path.suffix or len(path.parts) > 1:
        return path
    raise unknown("preset", str(source), by_name)


def _preset(name: str, presets: Path) -> Path:
    by_name = presets_by_name(presets)
    if name not in by_name:
        raise unknown("preset", name, by_name)
    return by_name[name]


def presets_by_name(presets: Path = PRESETS) -> dict[str, Path]:
    return {file.stem: file for file in presets.glob("*.yaml")}


def read_stored(data: bytes, place: str | Path) -> dict[str, Any]:
    """The settings in a config.yaml that a run wrote, under today's names."""
    version = migration.stated_version(data) or 1
    migration.refuse_newer(version, place)
    try:
        nested = yaml.load(data, yaml.CSafeLoader) or {}
    except yaml.YAMLError as error:
        raise _not_yaml(place, error) from None
    if not isinstance(nested, dict):
        raise InputError(f"{place}: expected `name: value` lines for the settings")
    return migration.migrate(flatten(nested), version)


def _not_yaml(place: str | Path, error: Exception) -> InputError:
    reason = " ".join(str(error).split()).replace('in "<byte string>",', "at")
    return InputError(f"{place} is not valid YAML: {reason}")


def read_file(model: type[Section], path: Path, is_stored: bool = False) -> dict[str, Any]:
    """A YAML file's values as text: YAML's own typing misreads `1e-4`, `off` and `12:00`.

    A file that states no format version is a user's own, unless it `is_stored` in a run folder.
    """
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes")
    if not is_stored and (found := MISPLACED_NO_BREAK_SPACE.search(data)):
        line = data.count(b"\n", 0, found.end()) + 1
        raise InputError(f"{path}, line {line}: a no-break space stands where YAML needs a space")
    try:
        root = yaml.compose(data, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise _not_yaml(path, error) from None

    version = migration.stated_version(data)
    if version != migration.FORMAT_VERSION and (version or is_stored):
        return read_stored(data, path)

    known = fields(model)
    values: dict[str, Any] = {}
    seen = set()

    def read(node: yaml.Node, key: str, line: int) -> None:
        place = f"{path}, line {line + 1}"
        if key in seen:
            raise InputError(f"{place}: {key} is set twice")
        seen.add(key)
        if is_untyped(key) and is_known(key, known):
            value = untyped.from_node(f"{place}: {key}", node)
            values.update(flatten({key: {} if key == KWARGS and value is None else value}))
        elif key in known or (key == BASE and isinstance(node, yaml.ScalarNode)):
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            if not all(isinstance(item, yaml.ScalarNode) for item in items):
                raise InputError(f"{place}: {key} takes a value, not further settings")
            texts = [item.value.strip() for item in items]
            values[key] = texts if isinstance(node, yaml.SequenceNode) else texts[0]
        elif key and not any(name.startswith(f"{key}.") for name in known):
            raise InputError(f"{place}: {unknown_setting(key, known)}")
        elif isinstance(node, yaml.MappingNode):
            for name, child in node.value:
                if not isinstance(name, yaml.ScalarNode) or not name.value:
                    raise InputError(f"{place}: expected the name of a setting")
                read(child, f"{key}.{name.value}".removeprefix("."), name.start_mark.line)
        elif node.value:
            raise InputError(f"{place}: expected `name: value` lines for {key or 'the settings'}")

    if root is not None:
        read(root, "", root.start_mark.line)
    return values
