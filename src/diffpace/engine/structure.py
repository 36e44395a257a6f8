"""What a proof about a call is valid for: the structure of its arguments, and code that keeps no state."""

import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Generator, Tensor, nn

from diffpace.distributed.digests import checksum
from diffpace.private.torch import forward_hooks, writes_to

_SCALARS = (type(None), bool, int, str)
_DEEPEST_OBJECT = 4
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_modules", "_buffers"} | {"_hf_hook", "_diffusers_hook", "forward"}


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those in nested lists, tuples and dicts, in order. Other objects are not looked into."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Replace `tensors_in(value)`. A container in which nothing changes is kept, since a callee may write to it."""
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, list | tuple | dict):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [map_tensors(function, item) for item in old]
    if all(after is before for after, before in zip(new, old, strict=True)):
        return value
    if isinstance(value, dict):
        return (
            type(value)(**dict(zip(value, new, strict=True)))
            if type(value) is not dict
            else dict(zip(value, new, strict=True))
        )
    return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)


def copy_for_trial(value: Any) -> Any:
    """Arguments that a trial run may write to or use up: tensors, generators, lists, and objects such as a KV cache.

    What is one object in `value` is one in the copy. Modules and functions are not copied.
    """
    copies: dict[int, Any] = {}

    def copied(item: Any, depth: int) -> Any:
        if id(item) in copies:
            return copies[id(item)]
        twin: Any
        if isinstance(item, Tensor):
            twin = item.clone()
        elif isinstance(item, Generator):
            twin = item.clone_state()
        elif isinstance(item, list | tuple):
            items = [copied(inner, depth) for inner in item]
            twin = type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
        elif isinstance(item, dict):
            twin = copy.copy(item)
            for name, inner in item.items():
                twin[name] = copied(inner, depth)
        elif callable(item) or not (attributes := _contents(item, depth)):
            return item
        elif (twin := copy.copy(item)) is not item:  # an enum's member is its own copy
            vars(twin).update({name: copied(inner, deeper) for name, inner, deeper in attributes})
        copies[id(item)] = twin
        return twin

    return copied(value, 0)


def signature_of(value: Any, *, sizes: bool = True) -> Hashable:
    """Equal for arguments that take code down the same path.

    Without `sizes`, shapes and integers may differ, and a float counts only by whether it is zero.
    """

    def describe(item: Any, depth: int) -> Any:
        if isinstance(item, Tensor):
            return tuple(item.shape) if sizes else item.ndim, item.dtype
        if isinstance(item, _SCALARS):
            return item if sizes or type(item) is not int else int
        if isinstance(item, float):
            return float, item.hex() if sizes else item == 0
        return type(item), tuple((name, describe(inner, deeper)) for name, inner, deeper in _contents(item, depth))

    return describe(value, 0)


def settings_of(module: nn.Module) -> Hashable:
    """Equal for modules that run the same code, whatever their weights' values."""
    hooks = tuple(id(hook) for inner in module.modules() for hook in foreign_hooks(inner))
    own_forwards = tuple(type(vars(inner).get("forward")).__name__ for inner in module.modules())
    shapes = tuple(tuple(weight.shape) for weight in module.parameters())
    return signature_of(module), shapes, own_forwards, hooks


def foreign_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Its forward hooks, other than ours and FSDP's."""
    return [
        hook
        for hook in forward_hooks(module)
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(
            ("diffpace.", "torch.distributed.")
        )
    ]


def state_of(value: Any) -> Hashable:
    """Changes when code stores something in a module or in an argument, such as a KV cache. Weights are no state.

    Under `inference_mode`, where writes are not counted, the host waits for the tensors' checksums.
    """

    def describe(item: Any, depth: int) -> Hashable:
        if isinstance(item, Tensor):
            return id(item), int(checksum(item)) if _hides_writes(item) else writes_to(item)
        if isinstance(item, Generator):
            return item.get_state().numpy().tobytes()
        if isinstance(item, (*_SCALARS, float)):
            return item
        return tuple((name, describe(inner, deeper)) for name, inner, deeper in _contents(item, depth))

    return describe(value, 0)


def _hides_writes(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_inference() and tensor.device.type != "meta"


def _contents(item: Any, depth: int) -> list[tuple[Any, Any, int]]:
    """The items of a container or the attributes of an object, each with its name and how many objects deep it lies."""
    if isinstance(item, list | tuple):
        return [(None, inner, depth) for inner in item]
    if isinstance(item, dict):
        return [(name, inner, depth) for name, inner in item.items()]
    if isinstance(item, nn.Module):
        own = [name for name in vars(item) if name not in _BOOKKEEPING and not name.startswith(("__", "diffpace"))]
        return [(name, vars(item)[name], depth) for name in own] if depth <= 1 else []
    if depth >= _DEEPEST_OBJECT or isinstance(item, type) or type(item).__module__.startswith(("diffpace.", "torch")):
        return []
    return [(name, inner, depth + 2) for name, inner in getattr(item, "__dict__", {}).items()]
