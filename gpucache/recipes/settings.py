"""The settings of a vision or a task are its dataclass fields, but for those marked `compare=False`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from gpucache.store.settings import Settings

T = TypeVar("T")


def settings_of(component: Any) -> Settings:
    return {field.name: value for field, value in _fields(component)}


def defaults_of(component: Any) -> Settings:
    return {
        field.name: field.default
        for field, _ in _fields(component)
        if field.default is not dataclasses.MISSING
    }


def from_settings(kind: type[T], settings: Mapping[str, Any]) -> T:
    """Takes the settings that `kind` has. Those that a cache lacks get their defaults."""
    names = {field.name for field in dataclasses.fields(kind) if field.compare}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in settings.items() if name in names})


def _fields(component: Any) -> Iterator[tuple[dataclasses.Field[Any], Any]]:
    """A component that wraps another has that one's settings too."""
    for field in dataclasses.fields(component):
        value = getattr(component, field.name)
        if dataclasses.is_dataclass(value):
            yield from _fields(value)
        elif field.compare:
            yield field, value
