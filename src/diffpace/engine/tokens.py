"""Context parallelism outside attention: where tokens are cut into shards and put together again.

Shard i of every stream belongs to the rank with ``slab * ulysses degree + ulysses index == i``, where the slab is its
block of the ring or its patch. Tensor parallelism may cut a shard further, into pieces (see `spread`). Every size
follows from the streams' whole lengths, so none is ever exchanged.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from diffpace.engine.generation import Call, Slab
from diffpace.engine.instances import map_leaves, positional_names
from diffpace.engine.mesh import Mesh
from diffpace.engine.shares import shares, take
from diffpace.errors import PlanError
from diffpace.families.description import Cut, Family, Gather
from diffpace.families.paths import find


class Shards:
    """How the streams of the running denoiser call are dealt out. Outside a call nothing is cut."""

    def __init__(self, mesh: Mesh, current_call: Callable[[], Call | None]) -> None:
        self._mesh = mesh
        self._current_call = current_call

    @property
    def call(self) -> Call | None:
        return self._current_call()

    @property
    def active(self) -> bool:
        return (call := self.call) is not None and call.slab is not None

    @property
    def slab(self) -> Slab:
        assert self.call is not None and self.call.slab is not None
        return self.call.slab

    @property
    def count(self) -> int:
        return self.slab.total * self._mesh.ulysses.size

    @property
    def index(self) -> int:
        return self.of_slab[self._mesh.ulysses.index]

    @property
    def of_slab(self) -> range:
        """The shards of this rank's Ulysses group."""
        return shares(self.count, self.slab.total)[self.slab.number]

    @property
    def pieces(self) -> int:
        return self.call.pieces if self.call else 1

    def own_spans(self, streams: Iterable[str]) -> list[range]:
        """This rank's shard, or its piece of that where tensor parallelism cuts further."""
        piece = self._mesh.tp.index if self.pieces > 1 else 0
        return [_piece(span, piece, self.pieces) for span in self.spans(streams, [self.index])]

    def own_tokens(self, streams: tuple[str, ...], slab: int) -> int:
        """How many tokens this rank has when it works on a slab."""
        shard, piece = slab * self._mesh.ulysses.size + self._mesh.ulysses.index, self._mesh.tp.index % self.pieces
        return sum(len(_piece(span, piece, self.pieces)) for span in self.spans(streams, [shard]))

    @property
    def _lengths(self) -> dict[str, int]:
        return self.call.lengths if self.call else {}

    def slab_on_axis(self) -> Slab:
        axis = self._mesh.patch if self._mesh.patch.size > 1 else self._mesh.ring
        return Slab(axis.size, axis.index, lambda output, tokens: axis.concatenate(output, 1, tokens))

    def length(self, stream: str) -> int:
        if stream not in self._lengths:
            raise PlanError(f"The model uses its {stream} tokens before its family's description has cut them.")
        return self._lengths[stream]

    def spans(self, streams: Iterable[str], shards: Iterable[int]) -> list[range]:
        """Where the tokens of some shards lie in the joined whole streams, in the order in which ranks hold them."""
        start, cut_streams = 0, []
        for stream in streams:
            length = self.length(stream)
            cut_streams.append([range(start + s.start, start + s.stop) for s in shares(length, self.count)])
            start += length
        return [stream[shard] for shard in shards for stream in cut_streams]

    def sizes(self, streams: tuple[str, ...]) -> list[list[int]]:
        """The tokens on each rank, by slab and then by Ulysses index."""
        lengths = tuple(self.length(stream) for stream in streams)
        return (_sizes if torch.compiler.is_compiling() else _known_sizes)(lengths, self.count, self.slab.total)

    def cut(self, tensor: Tensor, where: Cut, label: str) -> Tensor:
        if not self.active or tensor.ndim in where.tokenless_ndim:
            return tensor
        shape = tuple(tensor.shape)
        if tensor.ndim not in where.ndim:
            expected = " or ".join(map(str, where.ndim))
            raise PlanError(f"{label} has the shape {shape}, where its family expects {expected} dimensions.")
        streams = (where.stream,) if isinstance(where.stream, str) else where.stream
        if isinstance(where.stream, str) and (where.opens or where.stream not in self._lengths):
            self._lengths[where.stream] = shape[where.dim]
        if shape[where.dim] != (length := sum(self.length(stream) for stream in streams)):
            fitting = list(shape)
            fitting[where.dim] = length
            raise PlanError(
                f"{label} has the shape {shape}, where the {' and '.join(streams)} tokens need {tuple(fitting)}."
            )
        return take(
            tensor, where.dim, self.spans(streams, [self.index]) if where.positions else self.own_spans(streams)
        )

    def gather(self, shard: Tensor, stream: str) -> Tensor:
        if not self.active:
            return shard
        mesh, sizes = self._mesh, self.sizes((stream,))
        self.check_shard(shard, len(self.own_spans([stream])[0]), f"The gathered {stream} tensor")
        if self.pieces > 1:
            pieces = shares(sizes[self.slab.number][mesh.ulysses.index], self.pieces)
            shard = mesh.tp.concatenate(shard, 1, [len(piece) for piece in pieces])
        return self.slab.join(
            mesh.ulysses.concatenate(shard, 1, sizes[self.slab.number]), [sum(slab) for slab in sizes]
        )

    def check_shard(self, shard: Tensor, expected: int, label: str) -> None:
        if shard.shape[1] != expected:
            raise PlanError(
                f"{label} has the shape {tuple(shard.shape)}, where this rank's shard has {expected} tokens. "
                "The family's description misses a tensor that carries tokens."
            )


def _piece(span: range, piece: int, pieces: int) -> range:
    share = shares(len(span), pieces)[piece]
    return range(span.start + share.start, span.start + share.stop)


def _sizes(lengths: tuple[int, ...], shards: int, slabs: int) -> list[list[int]]:
    by_stream = [shares(length, shards) for length in lengths]
    return [[sum(len(stream[shard]) for stream in by_stream) for shard in slab] for slab in shares(shards, slabs)]


_known_sizes = lru_cache(maxsize=256)(_sizes)


class TokenHooks:
    """The hooks that cut and gather. They follow their paths, since loading a LoRA wraps a layer in another."""

    def __init__(self, model: nn.Module, family: Family, shards: Shards) -> None:
        self._model, self._family, self._shards = model, family, shards
        self._hooked: list[tuple[str, nn.Module, RemovableHandle]] = []
        self._hook_all()

    def follow_replacements(self) -> None:
        if any(self._model.get_submodule(path) is not module for path, module, _ in self._hooked):
            for _, _, handle in self._hooked:
                handle.remove()
            self._hook_all()

    def _hook_all(self) -> None:
        self._hooked = [
            (path, module, self._hook(where, path, module))
            for where in self._family.tokens
            for path, module in find(self._model, where.module).items()
        ]

    def _hook(self, where: Cut | Gather, path: str, module: nn.Module) -> RemovableHandle:
        if isinstance(where, Gather):
            return module.register_forward_hook(partial(_gather_output, self._shards, where))
        if where.argument is None:
            return module.register_forward_hook(partial(_cut_output, self._shards, where, f"The output of {path}"))
        label = f"{path}.{where.argument}" if path else where.argument
        hook = partial(_cut_argument, self._shards, where, label, positional_names(type(module).forward))
        return module.register_forward_pre_hook(hook, with_kwargs=True)


def _cut_all(shards: Shards, where: Cut, label: str, value: Any) -> Any:
    return map_leaves(lambda _, leaf: shards.cut(leaf, where, label) if isinstance(leaf, Tensor) else leaf, value)


def _cut_argument(
    shards: Shards, where: Cut, label: str, names: list[str], _: nn.Module, args: tuple[Any, ...], kwargs: Any
) -> tuple[tuple[Any, ...], Any]:
    if where.argument in kwargs:
        return args, {**kwargs, where.argument: _cut_all(shards, where, label, kwargs[where.argument])}
    named = zip(names, args, strict=False)
    return tuple(_cut_all(shards, where, label, arg) if name == where.argument else arg for name, arg in named), kwargs


def _cut_output(shards: Shards, where: Cut, label: str, _module: nn.Module, _args: Any, output: Any) -> Any:
    if where.item is None:
        return _cut_all(shards, where, label, output)
    return tuple(_cut_all(shards, where, label, item) if i == where.item else item for i, item in enumerate(output))


def _gather_output(shards: Shards, where: Gather, _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
    return shards.gather(output, where.stream)
