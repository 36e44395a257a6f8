"""`compile`: regional `torch.compile` of the denoiser's blocks.

Blocks of one kind share their code, and other techniques work between the blocks. A block is compiled twice at most:
for the shapes of the model's first call, which gives the fastest code, and once more for tokens of any number.
"""

from collections.abc import Hashable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from diffpace.engine.call import Call
from diffpace.engine.parts import Denoiser
from diffpace.engine.technique import Run, Technique, has_trait
from diffpace.errors import PlanError
from diffpace.plan import Plan, keys_under
from diffpace.private.torch import IN_WRITTEN_ORDER, compiler_settings, compiles_fp8_on_any_gpu
from diffpace.techniques.quantization import FIRST_WITH_FP8
from diffpace.utils.patching import Function, is_wrapped
from diffpace.utils.trees import Arguments, shapes_of

MOST_VARIANTS = 512
"""How often one block's code may be compiled. A UNet has some twenty shapes, and some plans add each image size."""
_OWNER = "diffpace_compile"

Variant = Literal["static", "dynamic"]


class Compile(Technique[Denoiser]):
    name = "torch.compile"
    keys = keys_under("compile")

    @classmethod
    def check_machine(cls, plan: Plan) -> None:
        if not torch.cuda.is_available() or torch.version.hip:
            return
        keys = [f"{key}=fp8" for key in ("quant", "wire") if getattr(plan, key) == "fp8"]
        if keys and torch.cuda.get_device_capability() < FIRST_WITH_FP8 and not compiles_fp8_on_any_gpu():
            raise PlanError(
                f"torch {torch.__version__} cannot compile {' or '.join(keys)} for a GPU without fp8, such as this "
                "one. Leave out compile or fp8, or upgrade to torch 2.13."
            )

    @classmethod
    def check(cls, plan: Plan, part: Denoiser) -> str | None:
        if not (blocks := part.blocks()):
            raise PlanError(f"{part.title} has no list of blocks to compile. Leave compile out, and use torch.compile.")
        if any(is_wrapped(block) for block, _ in blocks.values()):
            return f"Blocks of {part.title} are offloaded or wrapped, and so are not compiled. Apply the plan first."
        return None

    def install(self) -> None:
        self._first_shapes: Hashable = None
        self.variant: Variant = "static"
        if self.mesh.is_dry_run:  # the planner prices compiled blocks from eager ones
            return
        for block, _ in self.part.blocks().values():
            if next(block.children(), None) is not None:  # pp has emptied the other stages' blocks
                self.patches.set(block, _OWNER, self)
                self.patches.wrap_forward(block, _compiled)

    def around_call(self, call: Call, arguments: Arguments, run: Run) -> Any:
        if self.mesh.is_dry_run:
            return run(arguments)
        shapes = tuple(shapes_of(arguments))
        self._first_shapes = self._first_shapes or shapes
        if shapes != self._first_shapes and self._takes_any_size(call):
            self.variant = "dynamic"
            if call.layout is not None:
                call.layout.hide_sizes()
        else:
            self.variant = "static"
        with compiler_settings(MOST_VARIANTS):
            return run(arguments)

    def _takes_any_size(self, call: Call) -> bool:
        """Whether one code can serve all sizes. Blocks that cut tokens or keep stale keys need sizes as numbers."""
        if has_trait(self.techniques, "has_stale_keys"):
            return False
        return call.layout is None or not (self.part.layout.needs_proof or self.part.layout.attention_only)


def _compiled(eager: Function) -> Function:
    variants: dict[Variant, Function] = {
        "static": torch.compile(eager, dynamic=False, options=IN_WRITTEN_ORDER),
        "dynamic": torch.compile(eager, dynamic=True, options=IN_WRITTEN_ORDER),
    }

    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the user has compiled the block too
            return eager(block, *args, **kwargs)
        technique = vars(block)[_OWNER]
        if technique.part.has_guider_hooks:  # which come and go, unseen by compiled code
            return eager(block, *args, **kwargs)
        if not technique.part.layout.needs_proof:  # a derived layout knows its tensors by identity
            args, kwargs = tuple(map(_dense, args)), {name: _dense(value) for name, value in kwargs.items()}
        return variants[technique.variant](block, *args, **kwargs)

    return forward


def _dense(value: Any) -> Any:
    """Make a stream contiguous. The first block's are often views, whose strides would get it code of its own."""
    if not isinstance(value, Tensor) or value.ndim != 3 or 0 in value.stride():
        return value
    _, tokens, channels = value.shape
    is_dense = value.stride() == (tokens * channels, channels, 1) and value.storage_offset() == 0
    return value.detach() if is_dense else value.clone(memory_format=torch.contiguous_format)
