"""A transformer's blocks as one numbered chain, through which a technique can route the calls of the stock loop."""

from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from diffpace.engine.instances import extend, override, positional_names
from diffpace.engine.parts import Denoiser
from diffpace.errors import PlanError
from diffpace.families.description import Blocks

if TYPE_CHECKING:
    from diffpace.engine.generation import Call

_LINK = "diffpace_link"


class _Link(NamedTuple):
    index_in_chain: int
    inputs: tuple[tuple[str, int], ...]
    """The name and position of each stream's argument."""
    current_call: Callable[[], "Call | None"]


class BlockCall:
    """A call that the stock loop makes of a block. `inputs` has a tensor for each stream, or one that joins them."""

    def __init__(self, block: nn.Module, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> None:
        link: _Link = vars(block)[_LINK]
        self.block, self.index = block, link.index_in_chain
        self._stock, self._args, self._kwargs = stock, args, kwargs
        given = {(name, at): args[at] if at < len(args) else kwargs.get(name) for name, at in link.inputs}
        self._places = [place for place, value in given.items() if value is not None]
        self.inputs: list[Tensor] = [given[place] for place in self._places]

    def run(self, inputs: list[Tensor] | None = None) -> Any:
        args, kwargs = list(self._args), dict(self._kwargs)
        for (name, at), tensor in zip(self._places, inputs or (), strict=False):
            if at < len(args):
                args[at] = tensor
            else:
                kwargs[name] = tensor
        return self._stock(*args, **kwargs)

    def skip(self, inputs: list[Tensor] | None = None) -> Any:
        """What the block would return if it changed nothing."""
        inputs = inputs or self.inputs
        return tuple(inputs) if len(inputs) > 1 else inputs[0]


def why_no_chain(model: Denoiser) -> str | None:
    if model.family is None:
        return f"No family describes {model.title}"
    if not model.family.chained or not all(kind.streams for kind in model.family.blocks):
        return f"The blocks of {model.title} are not one chain"
    for block, kind in model.blocks().values():
        if missing := set(kind.input_names) - set(positional_names(type(block).forward)):
            return f"{type(block).__name__} has no argument {missing.pop()}, where its family expects a stream"
    return None


def link_blocks(model: Denoiser, current_call: Callable[[], "Call | None"]) -> None:
    block: Any
    for index, (block, kind) in enumerate(model.blocks().values()):
        vars(block)[_LINK] = _Link(index, _input_places(block, kind), current_call)
        extend(block, _linked)


def empty_out(block: nn.Module) -> None:
    """Drop a linked block's weights. It then hands its inputs on, through whatever hooks it has."""

    @wraps(type(block).forward)
    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if vars(block)[_LINK].current_call() is None:
            raise PlanError("Under pp this rank has only a stage of the blocks. Call the model, not its forward.")
        return BlockCall(block, block, args, kwargs).skip()

    for name in [name for name, _ in (*block.named_children(), *block.named_parameters(recurse=False))]:
        delattr(block, name)
    override(block, forward=forward)


def _input_places(block: nn.Module, kind: Blocks) -> tuple[tuple[str, int], ...]:
    names = positional_names(type(block).forward)
    return tuple((name, names.index(name)) for name in kind.input_names)


def _linked(cls: Any) -> dict[str, Any]:
    """`__call__` and not `forward`, so that a skipped block also skips its hooks, such as FSDP's gather."""

    def __call__(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        link: _Link = vars(block)[_LINK]
        if (call := link.current_call()) is not None:
            call.enter_block(link.index_in_chain)
            if call.route is not None:
                return call.route(BlockCall(block, partial(cls.__call__, block), args, kwargs))
        return cls.__call__(block, *args, **kwargs)

    return {"__call__": __call__}
