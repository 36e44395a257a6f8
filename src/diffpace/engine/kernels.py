"""The attention kernel: PyTorch's three, or FlashAttention's and SageAttention's through diffusers.

Tensors are [batch, tokens, heads, width]. The fastest kernels take no mask, so a call with one is left to PyTorch.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from diffpace.errors import PlanError
from diffpace.private.diffusers import attention, attention_and_lse, has_default_backend
from diffpace.private.torch import attention_with_lse

_PYTORCH = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_LIBRARIES = {  # diffusers' name, the module, and the package
    "flash-attn": ("flash", "flash_attn", "flash-attn"),
    "flash-attn-3": ("_flash_3", "flash_attn_interface", "flash-attn-3"),
    "sage": ("sage", "sageattention", "sageattention"),
}
_HOPPER = 9


def check_kernel(name: str) -> None:
    if name in _LIBRARIES and not find_spec(_LIBRARIES[name][1]):
        raise PlanError(f"attention={name} needs the package {_LIBRARIES[name][2]}, built for your GPU. Install it.")
    if name != "flash" and not torch.cuda.is_available():
        raise PlanError(f"attention={name} needs a GPU, and there is none. A CPU has attention=flash.")


def fastest_exact() -> str | None:
    """By their makers' figures, not by timing, so that every rank and run rounds alike. None is PyTorch's choice."""
    if not torch.cuda.is_available() or torch.version.hip:
        return None
    generation = torch.cuda.get_device_capability()[0]
    if generation == _HOPPER and find_spec(_LIBRARIES["flash-attn-3"][1]):
        return "flash-attn-3"
    return "cudnn" if _HOPPER <= generation <= _HOPPER + 1 else None


class Kernels:
    def __init__(self, asked: str | None) -> None:
        self._asked, self._default = asked, fastest_exact()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, backend: Any) -> Tensor:
        """`backend` is what the user has chosen in diffusers, which only the plan overrules."""
        name = self._choose(query, mask, backend)
        if name is None:
            return attention(query, key, value, mask, None if self._asked else backend)
        if name in _LIBRARIES:
            return attention(query, key, value, None, _LIBRARIES[name][0])
        others = [] if self._asked else [*_PYTORCH.values(), SDPBackend.MATH]
        with sdpa_kernel([_PYTORCH[name], *(each for each in others if each != _PYTORCH[name])], set_priority=True):
            return attention(query, key, value, None, "native")

    def attend_with_lse(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp of each query's scores, as [batch, tokens, heads]."""
        name = self._choose(query, bias, None)
        if name is not None and name in _LIBRARIES:
            return attention_and_lse(query, key, value, _LIBRARIES[name][0])
        out, lse = attention_with_lse(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), bias, name)
        return out.transpose(1, 2), lse.transpose(1, 2)

    def _choose(self, query: Tensor, mask: Tensor | None, backend: Any) -> str | None:
        is_half = query.element_size() == 2 or torch.is_autocast_enabled("cuda")
        if self._asked is None:
            suits = query.is_cuda and query.element_size() == 2 and query.shape[-1] in (64, 128)
            return self._default if suits and mask is None and backend is None and has_default_backend() else None
        if query.device.type == "cpu" and self._asked != "flash":
            raise PlanError(f"attention={self._asked} needs the model on a GPU. A CPU has attention=flash.")
        if query.is_cuda and not is_half and self._asked != "efficient":
            raise PlanError(f"attention={self._asked} needs 16 bits. In fp32, use attention=efficient.")
        return self._asked if mask is None else None
