"""Private and version-dependent names of PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.cuda._pin_memory_utils import pin_memory as pin_memory
from torch.cuda._pin_memory_utils import unpin_memory as unpin_memory
from torch.fx.experimental import _config as fx_config
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# Renamed in 2.13.
all_gather_single: Callable[..., Any] = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single: Callable[..., Any] = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_Group: Any = dist.ProcessGroup
all_to_all_on: Callable[..., Any] = getattr(_Group, "all_to_all_single", None) or _Group.alltoall_base
"""A group's own method, which skips the checks of `dist`. They take as long as NCCL's launch."""

CALL_SLOT, COMPILED_CALL_SLOT = "_call_impl", "_compiled_call_impl"
"""`nn.Module.__call__` looks these up on the instance: the second if `module.compile()` has set it, else the first."""

MOVE_METHOD = "_apply"
"""What `to`, `cuda` and `half` of a module call."""

MODULE_CONTAINERS = "_modules", "_parameters", "_buffers"
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
"""A view that its schema does not declare as one."""

READ_VERSION = Tensor._version.__get__  # type: ignore[attr-defined]
"""What a tensor subclass is asked when `writes_to` reads it."""
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
"""A context in which a subclass's `__torch_function__` is not called."""

IN_WRITTEN_ORDER: dict[str, Any] = {"reorder_for_locality": False, "reorder_for_peak_memory": False}
"""Options without which the compiler moves work out from between the start of an exchange and its wait."""


def is_profiling() -> bool:
    return bool(torch.autograd._profiler_enabled())


def writes_to(tensor: Tensor) -> int | None:
    """How often a tensor has been changed in place. That is not counted under `inference_mode`."""
    return None if tensor.is_inference() else tensor._version


def identity_of(tensor: Tensor) -> tuple[object, ...]:
    """A key that is equal for like views of the same memory until one is written to outside `inference_mode`."""
    device = tensor.device
    storage = tensor.untyped_storage()._cdata if device.type == "meta" else None  # there, all begin at address 0
    return tensor.data_ptr(), storage, tensor.shape, tensor.stride(), tensor.dtype, device, writes_to(tensor)


def written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """The positions and names of the arguments that an operator changes."""
    arguments = enumerate(operator._schema.arguments)
    return tuple((at, arg.name) for at, arg in arguments if arg.alias_info and arg.alias_info.is_write)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def call_with_hooks(module: nn.Module) -> Callable[..., Any]:
    """What calling a module does, whatever stands in its CALL_SLOT."""
    return partial(nn.Module._call_impl, module)


def uncompiled(module: Any) -> Any:
    """The module inside what `torch.compile` returned. Anything else is returned as it is."""
    return module._orig_mod if isinstance(module, OptimizedModule) else module


def compiler_of(compiled: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """From what `torch.compile` returned for a module: a decorator that compiles with the same options."""
    return compiled.dynamo_ctx


@contextmanager
def compiler_settings(most_variants: int) -> Iterator[None]:
    """Raise the compiler's limit of 8 variants for one function, beyond which it silently gives up.

    Also, code for any size must not take two equal sizes for one, or make a norm's epsilon an input. And a block
    whose layers have hooks must not run the code that was compiled for a block without, as by default it would.
    """
    settings = {
        "recompile_limit": most_variants,
        "accumulated_recompile_limit": most_variants,
        "specialize_float": True,
        "skip_nnmodule_hook_guards": False,
    }
    with torch._dynamo.config.patch(settings), fx_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


def compiles_fp8_on_any_gpu() -> bool:
    """Whether Inductor leaves fp8 to eager kernels on a GPU whose Triton lacks it."""
    from torch._inductor import utils

    return hasattr(utils, "is_triton_fp8_dtype_supported")


addmm_activation = torch._addmm_activation
"""On a GPU its GELU is the tanh approximation. On a CPU it is the exact one."""
scaled_mm, int_mm = torch._scaled_mm, torch._int_mm
row_scaled_mm_keeps_its_stream = torch.__version__ >= "2.12"
"""Earlier, the fp8 kernel for Ada ran on the default stream, and so raced with work on any other."""
INT_MM = torch.ops.aten._int_mm.default


def cpu_has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


def onednn_prepack(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, None)


def onednn_int8_linear(tokens: Tensor, zero_point: int, weight: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    """``(tokens - zero_point) @ weight.T * scales`` in fp32, for uint8 tokens and a prepacked int8 weight."""
    return torch.ops.onednn.qlinear_pointwise(
        tokens, 1.0, zero_point, weight, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


def gloo_timeout(group: Any) -> float:
    """The seconds after which a group's collective on the CPU fails."""
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def attention_with_lse(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, kernel: str | None = None
) -> tuple[Tensor, Tensor]:
    """Fused attention on [batch, heads, tokens, head_dim], with the natural-log log-sum-exp of each query's scores.

    Dynamo cannot trace the choice of kernel, so a compiled block calls this inside a custom op.
    """
    aten = torch.ops.aten
    if query.device.type == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=bias)[:2]

    head_dim, scale = query.shape[-1], query.shape[-1] ** -0.5
    if head_dim % 8:  # the CUDA kernels need aligned rows; zeros change no score
        query, key, value = (F.pad(x, (0, -head_dim % 8)) for x in (query, key, value))
    if bias is None and kernel == "cudnn" and _cudnn_accepts(query, key, value):
        out, lse = aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, scale=scale)[:2]
        lse = lse.flatten(2)  # some versions add a last dimension of 1
    elif bias is None and kernel != "efficient" and _flash_accepts(query, key, value):
        out, lse = aten._scaled_dot_product_flash_attention(query, key, value, scale=scale)[:2]
    else:
        if bias is not None:
            keys = key.shape[2]
            bias = F.pad(bias, (0, -keys % 16)).contiguous()[..., :keys].expand(*query.shape[:3], keys)
        out, lse = aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, scale=scale)[:2]
    return out[..., :head_dim], lse[..., : query.shape[2]]  # the efficient kernel pads its log-sum-exp


def _cudnn_accepts(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query.is_cuda and torch.backends.cuda.can_use_cudnn_attention(_described(query, key, value))


def _flash_accepts(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query.is_cuda and torch.backends.cuda.can_use_flash_attention(_described(query, key, value))


def _described(query: Tensor, key: Tensor, value: Tensor) -> Any:
    return torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, False)
