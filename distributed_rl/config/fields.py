"""The building blocks of settings. Values may arrive as text, and their type decides the parse."""

import enum
import re
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from distributed_rl import games


def _whole(value: Any) -> Any:
    """Lets `1e6` be a whole number."""
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            pass
    return value


def _split(value: Any) -> Any:
    """Lets `a,b` and `[a, b]` be lists."""
    if value is None:
        return []
    if isinstance(value, str):
        items = (item.strip(" '\"") for item in value.strip("[] ").split(","))
        return [item for item in items if item.lower() not in _NOTHING]
    return value


def _canonical_games(names: list[str]) -> list[str]:
    return list(dict.fromkeys(map(games.canonical, games.expand([name.strip() for name in names]))))


def check_import_name(key: str, name: str, expected: str = "module:Class") -> None:
    """Refuses a name of a user's class that the run's other processes could never import."""
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise ValueError(f"{key}={name!r:.80} is not {expected}")
    if name.startswith("__main__:"):
        raise ValueError(
            f"{key}={name}: other processes cannot import __main__; move the class to a module"
        )


_NOTHING = ("", "~", "null", "none")
CommaList = BeforeValidator(_split)

Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Games = Annotated[list[str], CommaList, AfterValidator(_canonical_games)]


class Role(enum.Enum):
    """A tag on a setting, or a section. Those with no tag define an experiment."""

    INCIDENTAL = "how long and where a run goes, not what it learns: a resume may change it"
    REPLICATE = "which of an experiment's runs this is"


_Type = TypeVar("_Type")
Incidental = Annotated[_Type, Role.INCIDENTAL]
Replicate = Annotated[_Type, Role.REPLICATE]


class Section(BaseModel):
    """A group of settings. The docstring under each field is its `--help` text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _read_nothing(cls, values: Any) -> Any:
        """`null` and `None` unset an optional setting; so does `auto`, unless it takes text."""
        if not isinstance(values, dict):
            return values
        values = dict(values)
        for name, field in cls.model_fields.items():
            types = get_args(field.annotation)
            words = _NOTHING if str in types else (*_NOTHING, "auto")
            if type(None) in types and str(values.get(name, 0)).lower() in words:
                values[name] = None
        return values
