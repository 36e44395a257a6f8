"""Changing one object without touching its class, and walking the arguments of its calls."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor


def override(instance: object, **members: Any) -> None:
    """Give the instance a subclass of the same name. Python looks `__call__` up on the class alone."""
    instance.__class__ = _subclass(type(instance), members)


def extend(instance: object, members: Callable[[Any], dict[str, Any]]) -> None:
    """`override` with the members that a function makes from the class.

    Instances that are extended alike get the same subclass, and so can share compiled code.
    """
    cls: Any = type(instance)
    instance.__class__ = _extended(cls, members)


@cache
def _extended(cls: Any, members: Callable[[Any], dict[str, Any]]) -> type:
    return _subclass(cls, members(cls))


def _subclass(cls: type, members: dict[str, Any]) -> type:
    return type(cls.__name__, (cls,), {"__module__": cls.__module__, "__doc__": cls.__doc__, **members})


def positional_names(method: Callable[..., Any]) -> list[str]:
    """The names that the positional arguments of a function in a class take, after `self`."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def map_leaves(function: Callable[[str, Any], Any], value: Any, name: str = "") -> Any:
    """Rebuild nested lists, tuples, dicts and dataclasses from ``function(nearest key, leaf)``."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{key: map_leaves(function, getattr(value, key), key) for key in names})
    if isinstance(value, dict):
        return {key: map_leaves(function, item, key) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item, name) for item in value)
    return function(name, value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda _, leaf: found.append(leaf) or leaf, value)  # type: ignore[func-returns-value]
    return found


def shapes_of(value: Any) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in leaves(value) if isinstance(leaf, Tensor)]
