"""Where techniques keep state: in a table that lasts for one call, for one guidance branch, or for one generation."""

from typing import Any, TypeVar

T = TypeVar("T")


class StateTable:
    """One object of each class. A technique defines a class for its state, and so never meets another's."""

    def __init__(self) -> None:
        self._entries: dict[type, Any] = {}

    def of(self, cls: type[T], *arguments: Any) -> T:
        """The entry, which is made from these arguments when it is first asked for."""
        if cls not in self._entries:
            self._entries[cls] = cls(*arguments)
        return self._entries[cls]

    def get(self, cls: type[T]) -> T | None:
        return self._entries.get(cls)

    def without(self, *classes: type) -> "StateTable":
        """Another table with the same objects, but none of these classes."""
        other = StateTable()
        other._entries = {cls: entry for cls, entry in self._entries.items() if cls not in classes}
        return other

    def discard(self, kind: type) -> None:
        """Drop the entries that are instances of it."""
        self._entries = {cls: entry for cls, entry in self._entries.items() if not isinstance(entry, kind)}

    def values(self) -> list[Any]:
        return list(self._entries.values())


class EndsWithCallback:
    """State of a generation that is dropped after the user's code has run, which may have written to anything."""


class EndsWithModel:
    """State of a generation that is dropped when a model's weights, adapters, attributes or hooks change."""


class EndsWithStep:
    """State of a generation that has something to do when a step ends."""

    def end_step(self) -> None:
        raise NotImplementedError
