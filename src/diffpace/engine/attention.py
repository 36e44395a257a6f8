"""The engine's side of an attention processor: it fits the mask to a rank's share and picks the exchanges."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from diffpace.engine import fusion, opaque
from diffpace.engine.generation import Call
from diffpace.engine.kernels import Kernels
from diffpace.engine.mesh import Mesh
from diffpace.engine.once import weights_of
from diffpace.engine.ring import ring_attention
from diffpace.engine.shares import shares, take
from diffpace.engine.spread import SpreadTokens
from diffpace.engine.tokens import Shards
from diffpace.engine.ulysses import UlyssesExchange
from diffpace.errors import PlanError
from diffpace.families.description import Cut, Family
from diffpace.families.parallel import Exchange, Parallel, Role, T, Tokens
from diffpace.families.paths import find
from diffpace.plan import Plan

_HEAD_GROUPS = 2
"""More groups hide little more, and each costs four exchanges and an attention launch."""

_FUSED_COPIES = ("to_qkv", "to_kv", "to_added_qkv")


class _Checked(Exchange):
    """An exchange that refuses a tensor which is not this rank's shard."""

    def __init__(self, exchange: Exchange, shards: Shards, tokens: int) -> None:
        self._exchange, self._shards, self._tokens, self.hides = exchange, shards, tokens, exchange.hides

    def send(self, role: Role, tensor: Tensor) -> None:
        self._shards.check_shard(tensor, self._tokens, f"Attention's {role}")
        self._exchange.send(role, tensor)

    def attend(self) -> Callable[[], Tensor]:
        return self._exchange.attend()


class ParallelAttention(Parallel):
    def __init__(self, mesh: Mesh, shards: Shards, plan: Plan) -> None:
        self._mesh, self._shards, self._kernels = mesh, shards, Kernels(plan.attention)
        self._overlap, self._wire, self._tuned = plan.overlap, plan.wire, plan.tuned

    @property
    def call(self) -> Call | None:
        return self._shards.call

    @property
    def spreads(self) -> bool:
        return self._shards.pieces > 1

    def length(self, stream: str, shard: Tensor) -> int:
        return self._shards.length(stream) if self._shards.active else shard.shape[1]

    def cut(self, tensor: Tensor, stream: str) -> Tensor:
        return self._shards.cut(tensor, Cut("", stream, opens=True), f"The {stream} tensor")

    def gather(self, shard: Tensor, stream: str) -> Tensor:
        return self._shards.gather(shard, stream)

    def spread(self, shard: Tensor, streams: tuple[str, ...]) -> Tokens:
        shards = self._shards
        if not self.spreads:
            return Tokens(shard)
        return SpreadTokens(shard, self._mesh.tp, [len(span) for span in shards.spans(streams, [shards.index])])

    def fused(self, layers: Sequence[Any]) -> tuple[Tensor, Tensor | None] | None:
        if torch.compiler.is_compiling() or self.call is None or not self.call.fuses:
            return None
        return fusion.fused(layers)

    def once(self, site: Hashable, compute: Callable[..., T], *inputs: Tensor, layers: Sequence[Any] = ()) -> T:
        if torch.compiler.is_compiling():
            return compute(*inputs)
        return self.keep(site, partial(compute, *inputs), inputs, layers=layers)

    def keep(
        self,
        site: Hashable,
        compute: Callable[[], T],
        inputs: Sequence[Tensor],
        layers: Sequence[Any],
        more: Any = None,
    ) -> T:
        call = self.call
        if call is None or not self._tuned or (weights := weights_of(layers, site)) is None:
            return compute()
        return call.keep(site, compute, inputs, (weights, more))

    def exchange(self, streams: tuple[str, ...], mask: Tensor | None, backend: Any, covered: bool = False) -> Exchange:
        mesh, shards, call = self._mesh, self._shards, self.call
        is_sharded = bool(streams) and shards.active
        sizes = shards.sizes(streams) if is_sharded else []
        if mask is not None:
            mask = mask[(None,) * (4 - mask.ndim)]
            mask = _select(mask, 1, [shares(mask.shape[1], mesh.tp.size)[mesh.tp.index]])
            mask = self._in_rank_order(mask, streams) if is_sharded else mask
        mask_has_heads = mask is not None and mask.shape[1] > 1

        def kernel(query: Tensor, key: Tensor, value: Tensor, heads: range) -> Tensor:
            own_mask = take(mask, 1, [heads]) if mask is not None and mask_has_heads else mask
            if is_sharded and mesh.ring.size > 1:
                ring = partial(ring_attention, mesh.ring, self._kernels, overlap=self._overlap, wire=self._wire)
                return ring([sum(block) for block in sizes], query, key, value, own_mask)
            if not (streams and len(heads) and call is not None and call.all_keys is not None):
                return self._kernels.attend(query, key, value, own_mask, backend) if query.numel() else query
            tensors = [query, key, value] + ([] if own_mask is None else [own_mask])
            settings = streams, getattr(backend, "value", backend)
            if torch.compiler.is_compiling():
                return opaque.start("attention", "attend_to_stale", tensors, settings, query.shape)()
            return self.attend_to_stale(*tensors, *settings)

        exchange = Exchange(kernel)
        if not is_sharded:
            return exchange
        tokens = sizes[shards.slab.number]
        if mesh.ulysses.size > 1:
            groups = _HEAD_GROUPS if self._overlap and not covered else 1
            exchange = UlyssesExchange(
                mesh.ulysses, tokens, kernel, groups=groups, overlap=self._overlap, wire=self._wire
            )
        return _Checked(exchange, shards, tokens[mesh.ulysses.index])

    def attend_to_stale(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
        """`rest` is any mask, then the streams and the backend."""
        *mask, streams, backend = rest
        call = self.call
        assert call is not None and call.all_keys is not None
        key, value = call.all_keys(call, streams, key, value)
        if query.numel() == 0:
            return torch.empty_like(query)
        return self._kernels.attend(query, key, value, mask[0] if mask else None, backend)

    def _in_rank_order(self, mask: Tensor, streams: tuple[str, ...]) -> Tensor:
        """Attention meets keys as text0, image0, text1, image1, ..., and the queries of its own slab."""
        shards = self._shards
        total = sum(shards.length(stream) for stream in streams)
        if mask.shape[2] not in (1, total) or mask.shape[3] not in (1, total):
            raise PlanError(
                f"attention_mask has the shape {tuple(mask.shape)}, where the {' and '.join(streams)} tokens need "
                f"{(*mask.shape[:2], 1, total)} or {(*mask.shape[:2], total, total)}."
            )

        def reorder(mask: Tensor) -> Tensor:
            mask = _select(mask, 2, shards.spans(streams, shards.of_slab))
            if shards.call is not None and shards.call.keys_are_whole:
                return mask
            return _select(mask, 3, shards.spans(streams, range(shards.count)))

        if torch.compiler.is_compiling():
            return reorder(mask)
        return self.keep("mask", partial(reorder, mask), [mask], (), more=shards.spans(streams, shards.of_slab))


def _select(mask: Tensor, dim: int, spans: list[range]) -> Tensor:
    return mask if mask.shape[dim] == 1 else take(mask, dim, spans)


def replace_processors(model: nn.Module, family: Family, parallel: ParallelAttention) -> dict[str, tuple[Any, object]]:
    """Returns each attention module with its new processor, by path. One that has no stock processor keeps its own."""
    installed: dict[str, tuple[Any, object]] = {}
    for kind in family.attention:
        attn: Any
        for path, attn in find(model, kind.module).items():
            if type(attn.processor) not in kind.stock:
                continue
            processor = kind.processor(parallel)
            processor.inherit_backend(attn.processor)
            attn.set_processor(processor)
            installed[path] = (attn, processor)
            # `fuse_qkv_projections` keeps the separate layers, and only those can be sent one by one or divided.
            if getattr(attn, "fused_projections", False):
                attn.fused_projections = False
                for name in _FUSED_COPIES:
                    if hasattr(attn, name):
                        delattr(attn, name)
    return installed
