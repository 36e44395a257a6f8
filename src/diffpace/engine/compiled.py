"""`torch.compile`, a block at a time: blocks of one kind share their code, and the cache and pp work between them."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from diffpace.engine.instances import extend
from diffpace.engine.parts import Denoiser
from diffpace.plan import Plan
from diffpace.private.torch import IN_WRITTEN_ORDER, allow_compilations

_MOST_VARIANTS = 512
"""Of one block's code: a UNet has some twenty shapes, and each size of image brings its own."""


def suits_cuda_graphs(plan: Plan) -> bool:
    """A graph replays kernels alone, so a block must hold no collective, and its weights must stay in place."""
    return plan.devices == plan.dp * plan.cfg and plan.fsdp == 1


def uses_cuda_graphs(plan: Plan) -> bool:
    return torch.cuda.is_available() and suits_cuda_graphs(plan)


def compile_blocks(model: Denoiser, plan: Plan) -> None:
    for block, _ in model.blocks().values():
        if next(block.children(), None) is not None:  # pp has emptied the other stages'
            extend(block, _members(uses_cuda_graphs(plan)))


@cache
def _members(graphs: bool) -> Callable[[Any], dict[str, Any]]:
    def members(cls: Any) -> dict[str, Any]:
        # Sizes are constants: ranks with uneven shards each compile their own, and no step changes them.
        options = IN_WRITTEN_ORDER | ({"triton.cudagraphs": True} if graphs else {})
        compiled = torch.compile(cls.forward, dynamic=False, options=options)

        @wraps(cls.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            with allow_compilations(_MOST_VARIANTS):
                return compiled(*args, **kwargs)

        return {"forward": forward}

    return members
