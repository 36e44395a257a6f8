"""Runs real code on tensors without storage, and records what a device would have to do."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import flop_registry

from diffpace.planner.dry_run import values
from diffpace.planner.dry_run.events import Access, Block, Event, Hold, Operator, Read, Work
from diffpace.planner.dry_run.values import HOST, META
from diffpace.private.torch import INT_MM, UNSAFE_VIEW, TorchDispatchMode, written_arguments

aten = torch.ops.aten

_TAG = "diffpace_tag"
_NUMBERS = itertools.count(1)
_VIEW = Operator("view", "view")
_NO_KERNEL = ("empty", "new_empty", "set_", "resize_")
_LOOKUPS = ("embedding", "index", "index_select", "gather")
_PARTIAL_WRITES = ("index_copy_", "index_put_", "index_add_", "scatter_")
_ALLOCATION = 512
"""PyTorch's allocator for GPUs rounds up to this."""

_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]
_known_outputs: dict[object, tuple[list[_Layout], bool, int]] = {}
"""Working out an operator's shapes takes far longer than looking them up."""


class _Tag:
    """Lives as long as the storage that carries it."""

    def __init__(self, recorder: "Recorder", size: int) -> None:
        self.number, self._recorder, self._size = next(_NUMBERS), recorder, -(-size // _ALLOCATION) * _ALLOCATION
        recorder.events.append(Hold(self.number, self._size))

    def __del__(self) -> None:
        self._recorder.events.append(Hold(self.number, -self._size))


class _Traits(NamedTuple):
    name: str
    work: Work
    needs_values: bool
    """For its result, or for its result's shape."""
    has_values: bool
    written: tuple[tuple[int, str], ...]


@cache
def _traits(func: Any) -> _Traits:
    name, tags = func.overloadpacket.__name__, set(func.tags)
    work: Work = "view" if name.startswith(_NO_KERNEL) else "elementwise"
    if func.overloadpacket in flop_registry or func in (aten.addmm_.default, INT_MM):
        work = "attention" if "attention" in name else "convolution" if "conv" in name else "matrix"
    needs = not tags.isdisjoint((torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape))
    has_values = "empty" not in name and torch.Tag.nondeterministic_seeded not in tags
    return _Traits(name, work, needs and name != "index", has_values, written_arguments(func))


def access(tensor: Tensor) -> Access:
    storage = tensor.untyped_storage()
    tag = getattr(storage, _TAG, None)
    return tag.number if tag else 0, min(tensor.nbytes, storage.nbytes())  # a broadcast is read once


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.blank: values.Blank = values.zeros
        self.longest_attention = 0, 0
        """Its queries and heads."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        with torch.no_grad(), _autocast_as_on_a_device(), _AsOnADevice(self), self:
            yield

    def take(self) -> list[Event]:
        """The events since the last `take`."""
        taken, self.events = self.events, []
        return taken

    @contextmanager
    def block(self, path: str, times: int) -> Iterator[None]:
        outer = self.take()
        try:
            yield
        finally:
            outer.append(Block(path, times, self.events))
            self.events = outer

    def one_kernel(self, name: str, work: Work, inputs: list[Tensor], output: Tensor, flops: int = 0) -> Tensor:
        reads, dtype = tuple(map(access, inputs)), str(output.dtype)
        self.events.append(Operator(name, work, flops, reads, (access(output),), output.numel(), dtype))
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is UNSAFE_VIEW:
            self.events.append(_VIEW)
            return func(*args, **kwargs)
        inputs: list[Tensor] = []
        key = func, _signature(args, inputs), _signature(kwargs.values(), inputs), *kwargs
        on_device = [each for each in inputs if each.device == META]
        if not on_device and kwargs.get("device") != META:
            return func(*args, **kwargs)

        traits = _traits(func)
        to_host = kwargs.get("device") == HOST or (traits.name == "copy_" and args[0].device == HOST)
        if to_host or traits.needs_values or (traits.name == "index" and _selects(args)):
            return self._read(func, args, kwargs, to_host=to_host)
        if traits.name == "cat" and all(isinstance(each, nn.Parameter) for each in inputs):
            return self._move_weights(func(*args, **kwargs))
        if traits.written:
            given = [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
            outputs = [each for each in given if isinstance(each, Tensor)]
            result = func(*args, **kwargs)
            flops = _flops(func, args, kwargs, result)
        else:
            result, outputs, flops = self._make(key, func, args, kwargs)
        _follow_values(func, args, kwargs, traits, inputs, outputs)
        self._record(traits, on_device, outputs, flops)
        return result

    def _make(self, key: object, func: Any, args: Any, kwargs: Any) -> tuple[Any, list[Tensor], int]:
        if known := _known_outputs.get(key):
            layouts, is_single, flops = known
            outputs = [torch.empty_strided(size, stride, dtype=dtype, device=META) for size, stride, dtype in layouts]
            result = outputs[0] if is_single else tuple(outputs)
        else:
            result = func(*args, **kwargs)
            is_single, flops = isinstance(result, Tensor), _flops(func, args, kwargs, result)
            items = result if isinstance(result, tuple | list) else [result]
            outputs = [each for each in items if isinstance(each, Tensor) and each.device == META]
            if len(outputs) == len(items) and not isinstance(result, list):
                _known_outputs[key] = [(each.shape, each.stride(), each.dtype) for each in outputs], is_single, flops
        self._hold(outputs)
        return result, outputs, flops

    def _move_weights(self, joined: Tensor) -> Tensor:
        """Fused layers take the place of their weights, once for all generations, and are held twice for a moment."""
        self.events += [Hold(number := next(_NUMBERS), joined.nbytes), Hold(number, -joined.nbytes)]
        return joined

    def _hold(self, tensors: list[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if not hasattr(storage, _TAG):
                setattr(storage, _TAG, _Tag(self, storage.nbytes()))

    def _read(self, func: Any, args: Any, kwargs: Any, *, to_host: bool) -> Any:
        self.events.append(Read())
        if func is aten.index.Tensor and not values.is_known(args[0]):  # only the masks' values matter
            places = [
                place
                for index in args[1]
                for place in (values.on_the_host(torch.where, [index], {}) if _is_mask(index) else [index])
            ]
            result = func(args[0], places)
        else:
            result = values.on_the_host(func, args, kwargs, self.blank)
            if to_host or not isinstance(result, Tensor):
                return result
            result = values.without_storage(result)
        self._hold([result])
        return result

    def _record(self, traits: _Traits, inputs: list[Tensor], outputs: list[Tensor], flops: int) -> None:
        name = traits.name
        if traits.work == "view" or not outputs:
            self.events.append(_VIEW)
            return
        reads, writes = tuple(map(access, inputs)), tuple(map(access, outputs))
        if name in _LOOKUPS:
            reads = ((reads[0][0], writes[0][1]),)
        elif name in _PARTIAL_WRITES:
            reads, writes = reads[1:], ((writes[0][0], reads[-1][1]),)
        elif name in ("copy_", "fill_", "zero_") or name.startswith("new_") or name.endswith("_like"):
            reads = reads[1:]
        dtype = (inputs if traits.work == "matrix" and inputs[0].element_size() == 1 else outputs)[0].dtype
        self.events.append(Operator(name, traits.work, flops, reads, writes, outputs[0].numel(), str(dtype)))


def _signature(items: Any, tensors: list[Tensor]) -> tuple[object, ...]:
    """All that decides an operator's shapes. Collects the tensors on the way."""
    signature: list[object] = []
    for item in items:
        if isinstance(item, Tensor):
            tensors.append(item)
            signature.append((item.shape, item.stride(), item.dtype))
        else:
            signature.append(_signature(item, tensors) if isinstance(item, list | tuple) else (type(item), item))
    return tuple(signature)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _selects(args: Any) -> bool:
    return any(map(_is_mask, args[1]))


def _flops(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    formula = flop_registry.get({aten.addmm_.default: aten.addmm, INT_MM: aten.mm}.get(func, func.overloadpacket))
    return formula(*args, **kwargs, out_val=result) if formula else 0


def _follow_values(
    func: Any, args: Any, kwargs: Any, traits: _Traits, inputs: list[Tensor], outputs: list[Tensor]
) -> None:
    if traits.has_values and all(map(values.is_known, inputs)) and all(map(values.is_worth_knowing, outputs)):
        result = values.on_the_host(func, args, kwargs)
        if result is not None and not traits.written:
            for output, known in zip(outputs, [result] if isinstance(result, Tensor) else result, strict=False):
                values.remember(output, known)
    elif traits.written:
        for output in outputs:
            values.forget(output)


def _autocast_as_on_a_device() -> AbstractContextManager[object]:
    """Models ask for autocast on their input's device, and PyTorch refuses the meta device. No mode is told of that."""
    stock = torch.autocast.__init__

    def init(context: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        stock(context, "cuda" if device_type == META.type else device_type, *args, **kwargs)

    return mock.patch.object(torch.autocast, "__init__", init)


class _AsOnADevice(TorchFunctionMode):
    """Undoes what PyTorch and the libraries do differently for tensors without storage."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._handlers: dict[Any, Any] = {
            F.scaled_dot_product_attention: self._attention,
            F.rms_norm: self._rms_norm,
            torch.rms_norm: self._rms_norm,
            Tensor.is_meta.__get__: lambda _: False,  # type: ignore[attr-defined]
            Tensor.new_tensor: lambda like, data, **given: torch.tensor(
                data, dtype=given.get("dtype") or like.dtype
            ).to(given.get("device") or like.device),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs:
            return self._handlers.get(func, func)(*args)
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") and not isinstance(args[0], Tensor):
            return func(*args, **kwargs | {"device": HOST}).to(kwargs["device"])  # otherwise the values are dropped
        return self._handlers.get(func, func)(*args, **kwargs)

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **__: Any
    ) -> Tensor:
        """A device has one kernel, which holds no matrix of scores and lays its output out by token."""
        self._recorder.longest_attention = max(self._recorder.longest_attention, (query.shape[-2], query.shape[-3]))
        shape = *query.shape[:-1], value.shape[-1]
        order = (0, 2, 1, 3) if len(shape) == 4 else range(len(shape))
        output = torch.empty_permuted(shape, list(order), dtype=query.dtype, device=META)
        inputs = [query, key, value] + ([] if attn_mask is None else [attn_mask])
        flops = 2 * (query.numel() + output.numel()) * key.shape[-2]
        return self._recorder.one_kernel("attention", "attention", inputs, output, flops)

    def _rms_norm(self, input: Tensor, *_: Any, **__: Any) -> Tensor:
        return self._recorder.one_kernel("rms_norm", "elementwise", [input], torch.empty_like(input))
