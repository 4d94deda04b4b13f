"""Declaration and validation of a job's settings. The command line, Blender and docs/settings.md derive from these."""

import math
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Self

from ..errors import SettingsError

Numbers = tuple[float, ...]
Names = tuple[str, ...]

COLOR_COMPONENTS = "R,G,B"
_MAX_MAGNITUDE = 1e30  # bounds a number that has no range of its own, so that it is finite in float32
_MAX_NAME_COUNT = 16


@dataclass(frozen=True)
class SettingSpec:
    """The type, default, range and help of one setting."""

    name: str
    value_type: Any  # bool, int, float, str, tuple for `Numbers`, or list for `Names`
    default: Any  # None means that the setting is optional, or that the job computes its value
    help: str  # whole sentences that make sense alone; the last has no period, since Blender appends one
    minimum: float = -math.inf
    maximum: float = math.inf
    unit: str = ""
    choices: Mapping[str, str] | None = None  # each allowed value, with its help
    component_names: str = ""  # the names of a tuple's components, as in "R,G,B"
    is_model: bool = False
    aliases: Mapping[str, str] = field(default_factory=dict)  # short names of models, which validation replaces
    max_count: int = 1  # above 1, a number or `Numbers` may be repeated; only several values become a tuple

    @property
    def component_count(self) -> int:
        """The number of components of a tuple."""
        return len(self.component_names.split(","))

    @property
    def allowed_values_text(self) -> str:
        """The allowed values as a phrase, such as "a number from 0 to 1"."""
        if self.choices:
            quantifier = "any of" if self.value_type is list else "one of"
            return f"{quantifier} {', '.join(self.choices)}"
        text = {
            bool: "on or off",
            str: "text",
            list: f"1 to {_MAX_NAME_COUNT} names",
            int: "a whole number",
            float: "a number",
            tuple: f"numbers {self.component_names}",
        }[self.value_type]
        if math.isfinite(self.maximum):
            text += f" from {self.minimum:.10g} to {self.maximum:.10g}"
        if self.unit:
            text += f" ({self.unit})"
        if self.max_count > 1:
            text += f", or up to {self.max_count} of them"
        return text

    @property
    def default_text(self) -> str:
        """The default as a user would type it, or an empty string if it is None."""
        if self.default is None:
            return ""
        if self.value_type is list:
            return "; ".join(self.default)
        if self.value_type is tuple:
            return ",".join(f"{component:g}" for component in self.default)
        if self.value_type is bool:
            return "on" if self.default else "off"
        return str(self.default)

    def _is_valid_number(self, value: Any) -> bool:
        number_type = Integral if self.value_type is int else Real
        if isinstance(value, bool) or not isinstance(value, number_type):
            return False
        return max(self.minimum, -_MAX_MAGNITUDE) <= typing.cast(float, value) <= min(self.maximum, _MAX_MAGNITUDE)

    def _is_valid_tuple(self, value: Any) -> bool:
        has_length = isinstance(value, list | tuple) and len(value) == self.component_count
        return has_length and all(map(self._is_valid_number, value))

    def _is_valid_name(self, value: Any) -> bool:
        if not isinstance(value, str):
            return False
        return value in self.choices if self.choices else bool(value.strip())

    def validate_value(self, value: Any) -> Any:
        """Return `value` as the declared type, or raise a SettingsError if it is not allowed."""
        if value is None and self.default is None:
            return None
        if self.value_type is tuple:
            is_repeated = self.max_count > 1 and isinstance(value, list | tuple) and not self._is_valid_tuple(value)
            items = value if is_repeated else [value]
            if 0 < len(items) <= self.max_count and all(map(self._is_valid_tuple, items)):
                tuples = tuple(tuple(map(float, item)) for item in items)
                return tuples if len(tuples) > 1 else tuples[0]
        elif self.value_type is list:
            names = value if isinstance(value, list | tuple) else [value]
            if 0 < len(names) <= _MAX_NAME_COUNT and all(map(self._is_valid_name, names)):
                return tuple(dict.fromkeys(self.aliases.get(name, name) for name in names))
        elif self.value_type in (int, float):
            numbers = value if self.max_count > 1 and isinstance(value, list | tuple | range) else [value]
            if 0 < len(numbers) <= self.max_count and all(map(self._is_valid_number, numbers)):
                values = tuple(map(self.value_type, numbers))
                return values if len(values) > 1 else values[0]
        elif isinstance(value, self.value_type) and (not self.choices or value in self.choices):
            return value
        raise SettingsError(f"The setting {self.name} must be {self.allowed_values_text}, not {value!r}.")


def declare_setting(default: Any, help: str, **spec_fields: Any) -> Any:
    """Return the dataclass field of a setting. Its name and `value_type` come from the attribute and its annotation."""
    return field(default=default, metadata={"spec": SettingSpec("", None, default, help, **spec_fields)})


def declare_model_setting(default: str | Names, help: str) -> Any:
    """Return the dataclass field of a setting that names one model, or several."""
    return declare_setting(default, f"{help}. Give a Hugging Face name or a directory", is_model=True)


def _get_value_type(annotation: Any) -> Any:
    """Return the `SettingSpec.value_type` of a field's type annotation."""
    if typing.get_origin(annotation) is types.UnionType:  # `T | None`
        annotation = typing.get_args(annotation)[0]
    if annotation == Names:
        return list
    return typing.get_origin(annotation) or annotation


def _flatten_names(values: Iterable[str | Names]) -> set[str]:
    names: set[str] = set()
    for value in values:
        names.update([value] if isinstance(value, str) else value)
    return names - {""}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base class of each job's settings. Construction validates every field, so an instance is always valid."""

    def __post_init__(self) -> None:
        for spec in self.list_specs():
            object.__setattr__(self, spec.name, spec.validate_value(getattr(self, spec.name)))

    @classmethod
    def list_specs(cls) -> list[SettingSpec]:
        """Return the spec of each setting, with the inherited ones first."""
        return [
            replace(setting.metadata["spec"], name=setting.name, value_type=_get_value_type(setting.type))
            for setting in fields(cls)
        ]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Return the settings with `values`, or raise a SettingsError for an unknown name or an invalid value."""
        names = [spec.name for spec in cls.list_specs()]
        for name in values:
            if name not in names:
                raise SettingsError(f"There is no setting {name!r}: the settings are {', '.join(names)}.")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def get_overrides(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults, which a new setting leaves unchanged."""
        return {
            setting.name: getattr(self, setting.name)
            for setting in fields(self)
            if getattr(self, setting.name) != setting.default
        }

    @classmethod
    def list_default_models(cls) -> set[str]:
        """Return the name of each model that the default settings use."""
        return _flatten_names(spec.default for spec in cls.list_specs() if spec.is_model)

    def list_models(self) -> set[str]:
        """Return the name or path of each model that these settings use, except those that their setting offers."""
        names: set[str] = set()
        for spec in self.list_specs():
            if spec.is_model:
                names |= _flatten_names([getattr(self, spec.name)]) - set(spec.aliases.values())
        return names
