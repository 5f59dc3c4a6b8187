"""Declare the keys under which an object is stored, so that its attributes can be renamed without changing files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

Stored = TypeVar("Stored")


@dataclass(frozen=True)
class Codec:
    """From a value to NumPy arrays and JSON values, and back. By default, it already is those."""

    dump: Callable[[Any], Any] = lambda value: value
    load: Callable[[Any], Any] = lambda stored: stored


@dataclass(frozen=True)
class Field:
    """One stored key. `attribute` names the object's own field, where that differs."""

    key: str
    codec: Codec | Schema[Any] = Codec()
    attribute: str | None = None


class Schema(Generic[Stored]):
    """The stored form of a dataclass: a dict with one key for each of its fields."""

    def __init__(self, cls: type[Stored], *keys: str | Field) -> None:
        self.cls = cls
        self.fields = [Field(key) if isinstance(key, str) else key for key in keys]
        self._by_attribute = {field.attribute or field.key: field for field in self.fields}
        if unmatched := self._by_attribute.keys() ^ {field.name for field in fields(cls)}:  # type: ignore[arg-type]
            raise TypeError(
                f"{cls.__name__} and its schema differ in {sorted(unmatched)}. For a renamed field, keep the key and "
                "give Field(key, attribute=...). To add or drop one, also write a migration."
            )

    def dump(self, value: Stored) -> dict[str, Any]:
        return {field.key: field.codec.dump(getattr(value, name)) for name, field in self._by_attribute.items()}

    def load(self, stored: Mapping[str, Any]) -> Stored:
        return self.cls(**{name: field.codec.load(stored[field.key]) for name, field in self._by_attribute.items()})


def list_of(schema: Schema[Any]) -> Codec:
    return Codec(lambda values: list(map(schema.dump, values)), lambda stored: list(map(schema.load, stored)))


def optional(schema: Schema[Any], absent: Any = None) -> Codec:
    """Allow None, which is stored as `absent`."""
    return Codec(
        lambda value: absent if value is None else schema.dump(value),
        lambda stored: None if stored == absent else schema.load(stored),
    )
