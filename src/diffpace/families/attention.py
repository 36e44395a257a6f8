"""What a family's attention processors are written against, and the steps that they share.

Tensors are [batch, tokens, heads, width] and hold this rank's tokens and heads. A processor projects them and hands
them to an `Exchange`; which ranks they then visit is the engine's business.
"""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from diffpace.private.diffusers import BackendSelectable

Role = Literal["q", "k", "v"]
Rotate = Callable[[Tensor], Tensor]

SEND_ORDER: tuple[Role, ...] = ("v", "q", "k")
"""Values are ready first, since they need no norm or rotation, and each tensor travels while the next is made."""


class Exchange(Protocol):
    """One attention over the tokens of all ranks."""

    def send(self, role: Role, tensor: Tensor) -> None:
        """Start a tensor on its way."""

    def attend(self) -> Callable[[], Tensor]:
        """Attend and start the result's return. Calling what this returns waits for [batch, tokens, channels]."""


class Parallel(Protocol):
    """The engine, as a processor sees it."""

    def exchange(self, streams: tuple[str, ...], mask: Tensor | None, backend: Any, covered: bool = False) -> Exchange:
        """Begin an attention over `streams`, joined in that order. With no streams, every rank has all the keys.

        `mask` is the whole stock mask, broadcastable to [batch, heads, queries, keys]. `covered` says that the caller
        has other work to do before and after `attend`, so the exchange need not hide behind attention itself.
        """

    def length(self, stream: str, shard: Tensor) -> int:
        """The number of tokens that all ranks together have of a stream."""

    def cut(self, tensor: Tensor, stream: str) -> Tensor:
        """Open a stream with a whole [batch, tokens, channels] tensor, and return this rank's shard."""

    def gather(self, shard: Tensor, stream: str) -> Tensor:
        """The inverse of `cut`."""


class Processor(BackendSelectable):
    """The base of a family's processors. `__call__` takes the arguments of the stock processor that it replaces."""

    def __init__(self, parallel: Parallel) -> None:
        self.parallel = parallel

    def begin(self, streams: tuple[str, ...], mask: Tensor | None = None, *, covered: bool = False) -> Exchange:
        return self.parallel.exchange(streams, mask, self.backend, covered)

    def joint(
        self, attn: Any, image: Tensor, text: Tensor, mask: Tensor | None, rotate: Rotate | None
    ) -> tuple[Tensor, Tensor]:
        """Attention over text and image together, each with projections of its own. Returns (image, text)."""
        exchange = self.begin(("text", "image"), mask)
        for role in SEND_ORDER:
            joined = torch.cat([project(attn, role, text, added=True), project(attn, role, image)], dim=1)
            exchange.send(role, rotate(joined) if rotate and role != "v" else joined)
        text, image = exchange.attend()().split([text.shape[1], image.shape[1]], dim=1)
        to_add_out = getattr(attn, "to_add_out", None)  # a model's last block may drop the text
        return attn.to_out[0](image), text if to_add_out is None else to_add_out(text)


def split_heads(attn: Any, projected: Tensor) -> Tensor:
    width = attn.inner_dim // attn.heads  # both keep their stock values; the tensor says how many heads are here
    return projected.unflatten(-1, (projected.shape[-1] // width, width))


def norm_heads(norm: nn.Module | None, tensor: Tensor) -> Tensor:
    return tensor if norm is None else norm(tensor)


def project(attn: Any, role: Role, tokens: Tensor, *, added: bool = False) -> Tensor:
    """Queries, keys or values, normalised head by head where the module does so."""
    linear, norm = (f"add_{role}_proj", f"norm_added_{role}") if added else (f"to_{role}", f"norm_{role}")
    return norm_heads(getattr(attn, norm, None), split_heads(attn, getattr(attn, linear)(tokens)))


def rotation(turns: Tensor) -> Rotate:
    """The rotary embedding for complex `turns` of [tokens, width / 2]: one product, where stock takes six kernels."""

    def rotate(tensor: Tensor) -> Tensor:
        if tensor.numel() == 0:
            return tensor
        pairs = torch.view_as_complex(tensor.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns[:, None]).flatten(-2).to(tensor.dtype)

    return rotate


def rotation_from_tables(tables: tuple[Tensor, Tensor] | None) -> Rotate | None:
    """The same, for cosine and sine tables that hold each angle twice in a row."""
    if tables is None:
        return None
    cos, sin = (table.flatten(0, -2)[:, ::2].float() for table in tables)
    return rotation(torch.complex(cos, sin))
