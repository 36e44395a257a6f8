"""Ulysses: an all-to-all trades "my tokens, all heads" for "all tokens, my heads", and another trades back.

On the wire a piece is laid out [tokens, batch, heads, width], so that the pieces which arrive already form the
sequence, in rank order. Tokens and heads may be uneven, or zero on a rank; nothing is padded.

To hide the exchanges, each tensor leaves as soon as it is projected, and heads travel in groups: one group is
attended to while the next arrives and the last returns.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from diffpace.engine.collectives import Axis, Pending
from diffpace.engine.shares import shares
from diffpace.engine.wire import decode, encode
from diffpace.families.parallel import Exchange, Kernel, Role


class UlyssesExchange(Exchange):
    def __init__(
        self, axis: Axis, tokens: list[int], kernel: Kernel, *, groups: int, overlap: bool, wire: str | None
    ) -> None:
        super().__init__(kernel)
        self._axis = axis
        self._tokens = tokens
        self._most_groups = groups
        self.hides = overlap
        self._wire = wire
        self._groups: list[list[range]] = []  # for each group, the heads of each rank
        self._arriving: dict[tuple[int, Role], Pending] = {}

    def send(self, role: Role, tensor: Tensor) -> None:
        self._groups = self._groups or _deal_heads(tensor.shape[2], self._axis.size, self._most_groups)
        tensor = encode(tensor) if self._wire and role != "k" else tensor
        self._arriving[0, role] = self._scatter(tensor, self._groups[0])
        self._local[role] = tensor
        if len(self._local) == 3:  # the other groups queue behind all of the first, which is needed soonest
            for group in range(1, len(self._groups)):
                for each_role, local in self._local.items():
                    self._arriving[group, each_role] = self._scatter(local, self._groups[group])
            self._local.clear()

    def attend(self) -> Pending:
        returning = []
        for group, heads in enumerate(self._groups):
            roles: tuple[Role, ...] = ("v", "q", "k")
            value, query, key = (self._arriving.pop((group, role))() for role in roles)
            dtype = key.dtype
            if self._wire:
                value, query = decode(value, dtype), decode(query, dtype)
            output = self._kernel(query, key, value, heads[self._axis.index])
            returning.append(self._give_back(encode(output) if self._wire else output, heads))

        returned: list[Tensor] = []

        def result() -> Tensor:
            if not returned:
                joined = torch.cat([piece for pieces in returning for piece in pieces()], dim=2)
                returned.append((decode(joined, dtype) if self._wire else joined).flatten(2))
            return returned[0]

        return result

    def _scatter(self, tensor: Tensor, heads: list[range]) -> Pending:
        batch, tokens, _, width = tensor.shape
        send = [tokens * batch * len(each) * width for each in heads]
        by_token = tensor.transpose(0, 1)
        if len(heads[0]) == len(heads[-1]):  # one copy serves all ranks
            pieces = by_token[:, :, heads[0].start : heads[-1].stop].unflatten(2, (len(heads), len(heads[0])))
            flat = pieces.movedim(2, 0).contiguous().view(-1)
        elif torch.compiler.is_compiling():
            flat = torch.cat([by_token[:, :, each.start : each.stop].flatten() for each in heads])
        else:
            flat = tensor.new_empty(sum(send))
            for piece, each in zip(flat.split(send), heads, strict=True):
                piece.view(tokens, batch, len(each), width).copy_(by_token[:, :, each.start : each.stop])
        own = len(heads[self._axis.index])
        arrived = self._all_to_all(flat, send, [count * batch * own * width for count in self._tokens])
        return lambda: arrived().view(sum(self._tokens), batch, own, width).transpose(0, 1)

    def _give_back(self, output: Tensor, heads: list[range]) -> Callable[[], list[Tensor]]:
        batch, _, own, width = output.shape
        tokens = self._tokens[self._axis.index]
        receive = [tokens * batch * len(each) * width for each in heads]
        flat = output.transpose(0, 1).contiguous().view(-1)
        arrived = self._all_to_all(flat, [count * batch * own * width for count in self._tokens], receive)
        return lambda: [
            piece.view(tokens, batch, len(each), width).transpose(0, 1)
            for piece, each in zip(arrived().split(receive), heads, strict=True)
        ]

    def _all_to_all(self, flat: Tensor, send: list[int], receive: list[int]) -> Pending:
        arrived = self._axis.all_to_all(flat, send, receive)
        if not self.hides:
            arrived()
        return arrived


def _deal_heads(heads: int, ranks: int, most_groups: int) -> list[list[range]]:
    """Groups are made of whole rounds of one head a rank, so that grouping never unbalances the ranks."""
    rounds = max(-(-heads // ranks), 1)
    groups = []
    for share in shares(rounds, min(most_groups, rounds)):
        start, stop = share.start * ranks, min(share.stop * ranks, heads)
        groups.append([range(start + each.start, start + each.stop) for each in shares(stop - start, ranks)])
    return groups
