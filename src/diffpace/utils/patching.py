"""Changes to a model that can be undone. They are made on instances, so every module keeps its class.

Nothing that is put on a module may be a closure over another object: `copy.deepcopy` copies bound methods, partials and
plain objects, but would leave a closure pointing at the original model.
"""

import copy
from collections.abc import Callable
from functools import cache, partial, update_wrapper, wraps
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from diffpace.private.torch import has_forward_hooks

Function = Callable[..., Any]
"""A `forward` as it stands in a class: it takes the module first."""
Decorator = Callable[[Function], Function]


_FUNCTION = "diffpace_forward"
_dispatchers: set[Function] = set()


@cache
def _dispatcher(stock: Function) -> Function:
    """The `forward` of a changed module, which other libraries' hooks can wrap like any other.

    It has stock's signature, which some pipelines read. It is bound as a method and shared by all modules of a class,
    since Dynamo would compile anew for each module that had a callable of its own.
    """

    @wraps(stock)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return getattr(module, _FUNCTION)(module, *args, **kwargs)

    _dispatchers.add(forward)
    return forward


def _forward_function(module: nn.Module) -> Function | None:
    """The function behind `forward`, if that is a method.

    Dynamo guards on the attribute, and not on `vars(module)`. So a block with another `forward` gets code of its own.
    """
    forward = module.forward
    return forward.__func__ if isinstance(forward, MethodType) else None


def _is_ours(module: nn.Module) -> bool:
    return _forward_function(module) in _dispatchers


def is_wrapped(module: nn.Module) -> bool:
    """Whether another library has replaced its `forward`, as offloading does. A removed hook leaves the stock one."""
    function = _forward_function(module)
    return function not in _dispatchers and function is not type(module).forward and "forward" in vars(module)


def has_hooks(module: nn.Module) -> bool:
    """Whether someone else has made calling the module do more than its `forward`."""
    return has_forward_hooks(module) or is_wrapped(module)


def is_untouched(module: nn.Module) -> bool:
    """Whether calling the module runs just its class's `forward`, with no change of ours or anyone's."""
    return not has_hooks(module) and not _is_ours(module)


@cache
def decorated(decorator: Decorator, function: Function) -> Function:
    """Modules that are changed alike get the very same function, and so share compiled code."""
    return decorator(function)


class _MethodWrapper:
    """A closure around one object's method. A deep copy of that object gets its own method back, without the closure.

    LTX-2 copies its scheduler for the audio in the middle of a call, and the copy must not step the original.
    """

    __wrapped__: Function

    def __init__(self, closure: Any) -> None:
        update_wrapper(self, closure.__wrapped__)
        self._closure = closure

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._closure(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Function:
        return copy.deepcopy(self.__wrapped__, memo)


def _wraps_method(value: object, owner: object, name: str) -> bool:
    wrapped = getattr(value, "__wrapped__", None) if isinstance(value, FunctionType) else None
    return isinstance(wrapped, MethodType | _MethodWrapper) and wrapped == getattr(owner, name, None)


class Patches:
    """One technique's changes, in order."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        """An attribute of the instance. It is never registered as a submodule or a pipeline's component."""
        earlier = [vars(owner)[name]] if name in vars(owner) else []
        self.on_undo(partial(_restore, owner, name, earlier))
        vars(owner)[name] = _MethodWrapper(value) if _wraps_method(value, owner, name) else value

    def wrap_forward(self, module: nn.Module, decorator: Decorator) -> bool:
        """Does nothing, and returns False, if another library has wrapped it: nothing can go beneath that."""
        if is_wrapped(module):
            return False
        if not _is_ours(module):
            stock = vars(module)[_FUNCTION] = type(module).forward
            vars(module)["forward"] = MethodType(_dispatcher(stock), module)
            self.on_undo(partial(_remove_forward, module))
        self.set(module, _FUNCTION, decorated(decorator, vars(module)[_FUNCTION]))
        return True

    @property
    def count(self) -> int:
        """How many changes it holds."""
        return len(self._undo)

    def hook(self, handle: RemovableHandle) -> None:
        self.on_undo(handle.remove)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def forget(self) -> None:
        """Give up undoing, and let go of what that would have needed."""
        self._undo.clear()

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def _restore(owner: object, name: str, earlier: list[object]) -> None:
    if earlier:
        vars(owner)[name] = earlier[0]
    else:
        vars(owner).pop(name, None)


def _remove_forward(module: nn.Module) -> None:
    """If another library has wrapped it since, it stays there, and now just calls the stock function."""
    if _is_ours(module):
        del vars(module)["forward"], vars(module)[_FUNCTION]
