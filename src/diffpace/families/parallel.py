"""What a family's attention processors are written against, and the steps that they share.

A `Processor` projects this rank's tokens to [batch, tokens, heads, head_dim], and hands them to an `Exchange`.
`Exchange`, `Tokens` and `Parallel` behave here as on one device. The engine's subclasses of them talk to other ranks.

A method that starts a collective returns a function that waits for it, so that the caller can do other work in between.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from diffpace.private.diffusers import BackendSelectable, attention

Role = Literal["q", "k", "v"]
T = TypeVar("T")
Rotate = Callable[[Tensor], Tensor]
Kernel = Callable[[Tensor, Tensor, Tensor, range], Tensor]
"""Attention of queries, keys and values of [batch, tokens, heads, head_dim], told which heads these are."""

SEND_ORDER: tuple[Role, ...] = ("v", "q", "k")
"""Values go first, since they need no norm or rotation. Sending each overlaps with projecting the next."""

_ROLES: tuple[Role, ...] = ("q", "k", "v")


class Exchange:
    """One attention over the tokens of all ranks."""

    overlaps = False
    """Whether sending a tensor overlaps with the caller's work on the next."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._local: dict[Role, Tensor] = {}

    def send(self, role: Role, tensor: Tensor) -> None:
        """Start sending a tensor."""
        self._local[role] = tensor

    def attend(self) -> Callable[[], Tensor]:
        """Attend, and start sending the result back. The returned function waits for [batch, tokens, channels]."""
        query, key, value = self._local.pop("q"), self._local.pop("k"), self._local.pop("v")
        output = self._kernel(query, key, value, range(query.shape[2])).flatten(2)
        return lambda: output

    def result(self) -> Tensor:
        """Attend, and wait for the result."""
        wait = self.attend()
        return wait()

    def send_qkv(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        """Send three tensors that are all ready."""
        for role, tensor in zip(SEND_ORDER, (value, query, key), strict=True):
            self.send(role, tensor)


class Tokens:
    """[batch, tokens, channels] as the input of column-parallel layers.

    Under sequence parallelism each rank has a shard. They then come in two parts: this rank's at once, and the others'
    when the all-gather has ended.
    """

    parts = range(1)

    def __init__(self, own: Tensor) -> None:
        self._own = own
        self.length = own.shape[1]

    def part(self, index: int) -> Tensor:
        """One part of the tokens. This waits for the all-gather if the part is other ranks'."""
        return self._own

    def start(self, function: Callable[[Tensor], Any]) -> "Work":
        """Begin a function that treats tokens apart. It runs on this rank's now, to overlap the all-gather."""
        return Work(self, function)

    def merge(self, parts: Sequence[Tensor]) -> Tensor:
        """Join the results for the parts, in the tokens' own order."""
        return parts[0]

    def pick(self, whole: Tensor, index: int) -> Tensor:
        """The inverse of `merge`."""
        return whole

    def sum(self, product: Callable[[int], Tensor]) -> Callable[[], Tensor]:
        """Reduce-scatter a row-parallel layer's output. `product` gives its partial sum for one part."""
        output = product(0)
        return lambda: output

    def project(self, layer: nn.Module, whole: Tensor) -> Callable[[], Tensor]:
        """Run a row-parallel layer on all the tokens, and reduce-scatter its output."""
        return self.sum(lambda index: layer(self.pick(whole, index)))


class Work:
    """A function's results for the parts of some tokens, each computed when it is first needed."""

    def __init__(self, tokens: Tokens, function: Callable[[Tensor], Any]) -> None:
        self._tokens, self._function = tokens, function
        self._done: dict[int, Any] = {}
        self._merged: list[Tensor] = []

    def part(self, index: int) -> Any:
        if index not in self._done:
            self._done[index] = self._function(self._tokens.part(index))
        return self._done[index]

    def finish(self) -> list[Any]:
        return [self.part(index) for index in self._tokens.parts]

    def whole(self) -> list[Tensor]:
        """For a function that returns several tensors: each of them, for all the tokens."""
        if not self._merged:
            self._merged = [self._tokens.merge(parts) for parts in zip(*self.finish(), strict=True)]
            self._done = {}
        return self._merged


class Parallel:
    """What a processor can ask of the engine."""

    @property
    def is_sequence_parallel(self) -> bool:
        """If so, only `Tokens` adds up a row-parallel layer's outputs, and no stock code may call such a layer."""
        return False

    def exchange(
        self, streams: tuple[str, ...], mask: Tensor | None, backend: Any, has_other_work: bool = False
    ) -> Exchange:
        """Begin an attention over `streams`, joined in that order. With no streams, every rank has all the keys.

        `mask` is the whole stock mask, broadcastable to [batch, heads, queries, keys]. With `has_other_work` the caller
        computes something else before and after `attend`, so the exchange need not overlap attention itself.
        """
        return Exchange(lambda query, key, value, _: attention(query, key, value, mask, backend))

    def spread(self, shard: Tensor, streams: tuple[str, ...]) -> Tokens:
        """Start the all-gather of some joined streams' tokens over the tensor-parallel ranks."""
        return Tokens(shard)

    def length(self, stream: str, shard: Tensor) -> int:
        """The number of tokens that all ranks together have of a stream."""
        return shard.shape[1]

    def cut(self, tensor: Tensor, stream: str) -> Tensor:
        """Open a stream with a whole [batch, tokens, channels] tensor, and return this rank's shard."""
        return tensor

    def gather(self, shard: Tensor, stream: str) -> Tensor:
        """The inverse of `cut`."""
        return shard

    def once(self, site: Hashable, compute: Callable[..., T], *inputs: Tensor, layers: Sequence[Any] = ()) -> T:
        """``compute(*inputs)``, memoized for as long as the inputs and the `layers` that it uses stay the same."""
        return compute(*inputs)

    def fused_matmul(self, layers: Sequence[Any]) -> Callable[[Tensor], Tensor] | None:
        """One matmul that gives the concatenated outputs of layers with the same input, if they can be fused."""
        return None


class Processor(BackendSelectable):
    """The base of a family's processors. `__call__` takes the arguments of the stock processor that it replaces."""

    def __init__(self, parallel: Parallel | None = None) -> None:
        """Without `parallel` it works as on one device. diffusers builds processors so when it loads an IP-Adapter."""
        self.parallel = parallel or Parallel()

    def begin(self, streams: tuple[str, ...], mask: Tensor | None = None, *, has_other_work: bool = False) -> Exchange:
        """`Parallel.exchange`, with the attention backend that the user has chosen."""
        return self.parallel.exchange(streams, mask, self.backend, has_other_work)

    def projections(
        self, attn: Any, tokens: Tokens, exchange: Exchange, *, added: bool = False
    ) -> Callable[[Role], Tensor]:
        """Queries, keys and values, as [batch, tokens, channels]: one fused QKV matmul, unless sends overlap."""
        layers = [getattr(attn, f"add_{role}_proj" if added else f"to_{role}") for role in _ROLES]
        if exchange.overlaps and len(tokens.parts) == 1:
            return lambda role: layers[_ROLES.index(role)](tokens.part(0))
        outputs = tokens.start(self.outputs_of(layers))
        return lambda role: outputs.whole()[_ROLES.index(role)]

    def outputs_of(self, layers: Sequence[nn.Module]) -> Callable[[Tensor], Sequence[Tensor]]:
        """A function from one input to the outputs of equally wide layers, by one fused matmul where possible."""
        if (fused := self.parallel.fused_matmul(layers)) is None:
            return lambda tokens: [layer(tokens) for layer in layers]
        return lambda tokens: fused(tokens).tensor_split(len(layers), dim=-1)

    def send_all(self, attn: Any, tokens: Tokens, exchange: Exchange, rotate: Rotate | None = None) -> None:
        """Project and send the queries, keys and values of a self-attention."""
        projected = self.projections(attn, tokens, exchange)
        for role in SEND_ORDER:
            exchange.send(role, rotated(role, as_heads(attn, role, projected(role)), rotate))

    def joint(
        self, attn: Any, image: Tensor, text: Tensor, mask: Tensor | None, rotate: Rotate | None
    ) -> tuple[Tensor, Tensor]:
        """Attention over text and image together, each with projections of its own. Returns (image, text)."""
        exchange = self.begin(("text", "image"), mask)
        texts, images = self.parallel.spread(text, ("text",)), self.parallel.spread(image, ("image",))
        of_text = self.projections(attn, texts, exchange, added=True)
        of_image = self.projections(attn, images, exchange)
        for role in SEND_ORDER:
            heads = [as_heads(attn, role, of_text(role), added=True), as_heads(attn, role, of_image(role))]
            exchange.send(role, rotated(role, torch.cat(heads, 1), rotate))
        text, image = exchange.result().tensor_split([texts.length], dim=1)
        wait_for_image = images.project(attn.to_out[0], image)
        if getattr(attn, "to_add_out", None) is not None:  # a model's last block may drop the text
            text = project_out(attn.to_add_out, texts, text)
        return wait_for_image(), text

    def rotation(self, tables: tuple[Tensor, Tensor] | None) -> Rotate | None:
        """The rotary embedding for cosine and sine tables that hold each angle twice in a row."""
        if tables is None:
            return None
        if torch.compiler.is_compiling():
            return partial(_rotate_in_reals, *(table.flatten(0, -2).float() for table in tables))
        return rotation(self.parallel.once("freqs_cis", lambda cos, sin: torch.complex(*_halves(cos, sin)), *tables))


def split_heads(attn: Any, projected: Tensor) -> Tensor:
    head_dim = attn.inner_dim // attn.heads  # both keep their stock values; the tensor says how many heads are here
    return projected.unflatten(-1, (projected.shape[-1] // head_dim, head_dim))


def as_heads(attn: Any, role: Role, projected: Tensor, *, added: bool = False) -> Tensor:
    """Split a projection into heads, and normalise each where the module does so."""
    norm, heads = getattr(attn, f"norm_added_{role}" if added else f"norm_{role}", None), split_heads(attn, projected)
    return heads if norm is None else norm(heads)


def project(attn: Any, role: Role, tokens: Tensor, *, added: bool = False) -> Tensor:
    """Queries, keys or values, normalised head by head where the module does so."""
    return as_heads(attn, role, getattr(attn, f"add_{role}_proj" if added else f"to_{role}")(tokens), added=added)


def project_out(layer: nn.Module, tokens: Tokens, attended: Tensor) -> Tensor:
    """`Tokens.project`, for a caller that has nothing to do while the ranks add up their outputs."""
    wait = tokens.project(layer, attended)
    return wait()


def rotated(role: Role, heads: Tensor, rotate: Rotate | None) -> Tensor:
    """Apply any rotary embedding to queries or keys. Values are left as they are."""
    return heads if rotate is None or role == "v" else rotate(heads)


def rotation(freqs_cis: Tensor) -> Rotate:
    """RoPE for complex `freqs_cis` of [tokens, head_dim / 2]: one multiplication, where stock takes six kernels."""

    def rotate(tensor: Tensor) -> Tensor:
        if tensor.numel() == 0:
            return tensor
        pairs = torch.view_as_complex(tensor.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * freqs_cis[:, None]).flatten(-2).to(tensor.dtype)

    return rotate


def rotation_of_streams(*freqs_cis: Tensor) -> Rotate:
    """RoPE for streams that each have their own `freqs_cis`, in real numbers, which is all that Inductor fuses."""
    tables = torch.cat([torch.view_as_real(table) for table in freqs_cis]).repeat_interleave(2, dim=-2)
    return partial(_rotate_in_reals, *tables.unbind(-1))


def _halves(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return cos.flatten(0, -2)[:, ::2].float(), sin.flatten(0, -2)[:, ::2].float()


def _rotate_in_reals(cos: Tensor, sin: Tensor, tensor: Tensor) -> Tensor:
    """RoPE for tables of [tokens, head_dim]. It takes no pair apart, so a GPU's kernel reads and writes whole rows."""
    values = tensor.float()
    partners = values.unflatten(-1, (tensor.shape[-1] // 2, 2)).flip(-1).flatten(-2)
    signs = torch.arange(tensor.shape[-1], device=tensor.device) % 2 * 2 - 1
    return (values * cos[:, None] + partners * (sin * signs)[:, None]).to(tensor.dtype)
