"""The engine's side of an attention processor: it fits the mask to a rank's share and picks the exchanges."""

from typing import Any

from torch import Tensor, nn

from diffpace.engine.collectives import Pending
from diffpace.engine.instances import override
from diffpace.engine.mesh import Mesh
from diffpace.engine.ring import ring_attention
from diffpace.engine.shares import shares, take
from diffpace.engine.tokens import Shards
from diffpace.engine.ulysses import Kernel, UlyssesExchange
from diffpace.errors import PlanError
from diffpace.families.attention import Exchange, Role
from diffpace.families.description import Cut, Family
from diffpace.families.paths import find
from diffpace.plan import Plan
from diffpace.private.diffusers import attention

_HEAD_GROUPS = 2
"""More groups hide little more, and each costs four exchanges and an attention launch."""

_FUSED_COPIES = ("to_qkv", "to_kv", "to_added_qkv")


class LocalExchange:
    """Heads stay where they are."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._tensors: dict[Role, Tensor] = {}

    def send(self, role: Role, tensor: Tensor) -> None:
        self._tensors[role] = tensor

    def attend(self) -> Pending:
        query, key, value = self._tensors.pop("q"), self._tensors.pop("k"), self._tensors.pop("v")
        output = self._kernel(query, key, value, range(query.shape[2])).flatten(2)
        return lambda: output


class _Checked:
    """An exchange that refuses a tensor which is not this rank's shard."""

    def __init__(self, exchange: Exchange, shards: Shards, sizes: list[list[int]]) -> None:
        self._exchange, self._shards, self._sizes = exchange, shards, sizes
        self.attend = exchange.attend

    def send(self, role: Role, tensor: Tensor) -> None:
        self._shards.check_shard(tensor, self._sizes, f"Attention's {role}")
        self._exchange.send(role, tensor)


class ParallelAttention:
    """Implements `families.attention.Parallel`."""

    def __init__(self, mesh: Mesh, shards: Shards, plan: Plan) -> None:
        self._mesh = mesh
        self._shards = shards
        self._overlap = plan.overlap
        self._wire = plan.wire

    def length(self, stream: str, shard: Tensor) -> int:
        return self._shards.length(stream) if self._shards.active else shard.shape[1]

    def cut(self, tensor: Tensor, stream: str) -> Tensor:
        return self._shards.cut(tensor, Cut("", stream, opens=True), f"The {stream} tensor")

    def gather(self, shard: Tensor, stream: str) -> Tensor:
        return self._shards.gather(shard, stream)

    def exchange(self, streams: tuple[str, ...], mask: Tensor | None, backend: Any, covered: bool = False) -> Exchange:
        mesh, shards, call = self._mesh, self._shards, self._shards.call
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
                blocks, overlap = [sum(block) for block in sizes], self._overlap
                return ring_attention(mesh.ring, blocks, query, key, value, own_mask, overlap=overlap, wire=self._wire)
            if streams and heads and call is not None and call.all_keys is not None:
                key, value = call.all_keys(call, streams, key, value)
            return attention(query, key, value, own_mask, backend) if query.numel() else query

        exchange: Exchange = LocalExchange(kernel)
        if is_sharded and mesh.ulysses.size > 1:
            groups = _HEAD_GROUPS if self._overlap and not covered else 1
            tokens = sizes[shards.slab.number]
            exchange = UlyssesExchange(
                mesh.ulysses, tokens, kernel, groups=groups, overlap=self._overlap, wire=self._wire
            )
        return _Checked(exchange, shards, sizes) if is_sharded else exchange

    def _in_rank_order(self, mask: Tensor, streams: tuple[str, ...]) -> Tensor:
        """Attention meets keys as text0, image0, text1, image1, ..., and the queries of its own slab."""
        shards = self._shards
        total = sum(map(shards.length, streams))
        if {mask.shape[2], mask.shape[3]} - {1, total}:
            raise PlanError(
                f"attention_mask has the shape {tuple(mask.shape)}, where the {' and '.join(streams)} tokens need "
                f"{(*mask.shape[:2], 1, total)} or {(*mask.shape[:2], total, total)}."
            )
        mask = _select(mask, 2, shards.spans(streams, shards.of_slab))
        if shards.call is not None and shards.call.keys_are_whole:
            return mask
        return _select(mask, 3, shards.spans(streams, range(shards.count)))


def _select(mask: Tensor, dim: int, spans: list[range]) -> Tensor:
    return mask if mask.shape[dim] == 1 else take(mask, dim, spans)


def replace_processors(model: nn.Module, family: Family, parallel: ParallelAttention) -> dict[str, tuple[Any, object]]:
    """Returns each attention module with its new processor, by path."""
    installed: dict[str, tuple[Any, object]] = {}
    for kind in family.attention:
        attn: Any
        for path, attn in find(model, kind.module).items():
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


def tune_blocks(model: nn.Module, family: Family) -> None:
    for kind in family.blocks:
        if kind.tuned is not None:
            for block in find(model, kind.module).values():
                override(block, forward=kind.tuned)
