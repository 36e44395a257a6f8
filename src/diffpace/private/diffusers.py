"""Private names of diffusers."""

from typing import Any

from diffusers.models.attention_dispatch import _AttentionBackendRegistry, dispatch_attention_fn
from torch import Tensor


class BackendSelectable:
    """An attention processor on which `model.set_attention_backend` takes effect."""

    _attention_backend: Any = None

    @property
    def backend(self) -> Any:
        return self._attention_backend

    def inherit_backend(self, processor: object) -> None:
        self._attention_backend = getattr(processor, "_attention_backend", None)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, backend: Any) -> Tensor:
    """Attention on [batch, tokens, heads, width] with the kernel that the user chose in diffusers."""
    return dispatch_attention_fn(query, key, value, attn_mask=mask, backend=backend)


def attention_and_lse(query: Tensor, key: Tensor, value: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """The log-sum-exp is [batch, tokens, heads]. diffusers hands on each library's own layout."""
    out, lse = dispatch_attention_fn(query, key, value, attention_kwargs={"return_lse": True}, backend=backend)
    return out, lse if backend == "_flash_3" else lse.transpose(1, 2)


def has_default_backend() -> bool:
    """Whether no kernel is chosen by `attention_backend` or in the environment."""
    return _AttentionBackendRegistry.get_active_backend()[0] == "native"


def is_parallel(model: object) -> bool:
    """Whether diffusers' own parallelism is on."""
    return getattr(model, "_parallel_config", None) is not None


def allow_tensor_parallel_on_cpu() -> None:
    from diffusers.hooks import tensor_parallel

    tensor_parallel._SUPPORTED_TP_DEVICES = (*tensor_parallel._SUPPORTED_TP_DEVICES, "cpu")


def modules_kept_in_fp32(model: object) -> list[str]:
    """The parts of parameter names that `from_pretrained` leaves in fp32."""
    return list(getattr(model, "_keep_in_fp32_modules", None) or [])
