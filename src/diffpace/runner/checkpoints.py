"""A component's safetensors files as a source of weights, plain or in bitsandbytes' nf4."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from diffpace.engine.quantized import NF4_BLOCK, QuantizedLinear, check_library
from diffpace.private import transformers as private_transformers
from diffpace.runner.weights import Source

_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_NF4_PARTS = (_NF4_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


def quantization_of(module: Any) -> str | None:
    """How the module's checkpoint is quantized, if it is."""
    config = getattr(module.config, "quantization_config", None)
    if config is None:
        return None
    config = config if isinstance(config, dict) else config.to_dict()
    is_nf4 = config.get("load_in_4bit") and config.get("bnb_4bit_quant_type") == "nf4"
    return "nf4" if is_nf4 else str(config.get("quant_method"))


def checkpoint_source(module: nn.Module, folder: Path, variant: str | None) -> Source | None:
    """None unless the files hold every weight of the hollow module under a known name.

    Layers that are stored in nf4 become `QuantizedLinear`s, whose `codes` and `scales` the source then has.
    """
    stored = {name: file for file in _weight_files(folder, variant) for name in _names_in(file)}
    is_encoder = isinstance(module, PreTrainedModel)
    names = private_transformers.current_names(module, stored) if is_encoder else {name: name for name in stored}
    by_current_name = {current: name for name, current in names.items()}
    weights = dict(module.named_parameters(remove_duplicate=False))
    if set(weights.values()) - {weight for name, weight in weights.items() if name in by_current_name}:
        return None

    def tensor(stored_name: str) -> Tensor:
        # A view of the mapped file: only the pages that are copied are read, and they go when the view does.
        with safe_open(stored[stored_name], framework="pt") as file:
            return file.get_tensor(stored_name)

    in_nf4 = {
        name.removesuffix(".weight"): by_current_name.pop(name)
        for name in weights
        if by_current_name.get(name, "") + _NF4_STATE in stored
    }
    for path in in_nf4:
        check_library("nf4")
        QuantizedLinear.take_over(module.get_submodule(path), "nf4")

    def read(name: str) -> Tensor | None:
        path, _, leaf = name.rpartition(".")
        if path in in_nf4 and leaf == "codes":
            return tensor(in_nf4[path]).view(torch.uint8)
        if path in in_nf4 and leaf == "scales":
            return _nf4_scales(
                {part: tensor(in_nf4[path] + part) for part in _NF4_PARTS if in_nf4[path] + part in stored}
            )
        return tensor(by_current_name[name]) if name in by_current_name else None

    return read


def _nf4_scales(parts: dict[str, Tensor]) -> Tensor:
    """A checkpoint may hold the scales quantized once more."""
    from bitsandbytes.functional import QuantState, dequantize_blockwise

    state = QuantState.from_dict({name.lstrip("."): part for name, part in parts.items()}, torch.device("cpu"))
    if state.blocksize != NF4_BLOCK:
        raise ValueError(f"its nf4 blocks hold {state.blocksize} weights, and diffpace reads those of {NF4_BLOCK}")
    return (dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax).float()


def _weight_files(folder: Path, variant: str | None) -> list[Path]:
    for tag in dict.fromkeys([f".{variant}" if variant else "", ""]):
        for stem in ("diffusion_pytorch_model", "model"):
            if (index := folder / f"{stem}.safetensors.index{tag}.json").is_file():
                return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
            if (single := folder / f"{stem}{tag}.safetensors").is_file():
                return [single]
    return []


def _names_in(file: Path) -> list[str]:
    with safe_open(file, framework="pt") as opened:
        return list(opened.keys())
