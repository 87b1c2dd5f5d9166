"""Values that no setting gives a type to: the arguments of a user's environment and wrappers.

They are written in YAML or JSON. YAML's own typing misreads `1e-4`, `off` and `12:00`, so here a
plain word is a number, `true`, `false` or `null`, as in JSON or in Python, and otherwise text.
"""

import re
from typing import Any

import yaml

from distributed_rl.errors import InputError

MAX_VALUES = 100_000  # YAML's aliases let a short text stand for an endless one
_WORDS = {"true": True, "false": False, "null": None, "None": None, "~": None, "": None}
_WORDS |= {"True": True, "False": False}
_WHOLE = re.compile(r"[+-]?(0|[1-9]\d{0,30}(_\d{3})*)")
_REAL = re.compile(r"[+-]?((\d+\.\d*|\.\d+)([eE][+-]?\d+)?|\d+[eE][+-]?\d+)")


def parse(key: str, text: str) -> Any:
    """The value of a flag. Unless it is a list, a mapping or in quotes, it is taken as it is."""
    if not text.lstrip().startswith(("[", "{", '"', "'")):
        return _typed(text)
    try:
        node = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = getattr(error, "problem", None) or "it is nested too deeply"
        raise InputError(f"{key}={text!r:.80} is not valid YAML: {reason}") from None
    assert node is not None
    return from_node(key, node)


def from_node(key: str, root: yaml.Node) -> Any:
    count = 0

    def read(node: yaml.Node) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES:
            raise InputError(f"{key} has over {MAX_VALUES:,} values")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _typed(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [read(item) for item in node.value]
        names = [name.value for name, _ in node.value]
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise InputError(f"{key} has a name that is repeated, or is not text")
        return {name.value: read(item) for name, item in node.value}

    try:
        return read(root)
    except RecursionError:
        raise InputError(f"{key} is nested too deeply") from None


class Dumper(yaml.SafeDumper):
    """Also quotes the text that `from_node` would take for something else."""

    def represent_str(self, text: str) -> yaml.ScalarNode:
        style = None if isinstance(_typed(text), str) else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


Dumper.add_representer(str, Dumper.represent_str)


def _typed(word: str) -> Any:
    if _WHOLE.fullmatch(word):
        return int(word)
    return float(word) if _REAL.fullmatch(word) else _WORDS.get(word, word)
