"""A tiny configuration of every transformer in diffusers, and the inputs of one call as its pipeline makes it."""

import inspect

import diffusers
import torch
from torch import nn

from tests.zoo import audio, image, others, video
from tests.zoo.entry import Entry, Sample

ZOO: dict[str, Entry] = image.ENTRIES | video.ENTRIES | audio.ENTRIES | others.ENTRIES

USES_FLEX_ATTENTION = "AnyFlowFARTransformer3DModel", "Kandinsky6SRTransformer3DModel", "WanAnimate2Transformer3DModel"
ROUNDS_TO_BF16 = ("Kandinsky5Transformer3DModel",)
"""Even in fp32, in the rotary embedding. So stock's output for a sample moves by 1e-5 with the size of its batch."""


def model_class(name: str) -> type:
    return getattr(diffusers, name, None) or getattr(diffusers.models.transformers, name)


def build(name: str) -> nn.Module:
    """In fp32 and eval mode, with the same weights every time."""
    from tests.models import redrawn  # which imports pipelines

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # for the buffers
        model = redrawn(model_class(name)(**ZOO[name].config))
    ZOO[name].prepare(model)
    return model.requires_grad_(False)  # on the CPU, flex attention refuses what needs gradients


def inputs(name: str, seed: int = 0) -> dict:
    """The keyword arguments of forward. Another seed gives other values and other padding in the same shapes."""
    arguments = ZOO[name].inputs(Sample(seed))
    if "return_dict" in inspect.signature(model_class(name).forward).parameters:
        arguments["return_dict"] = False
    return arguments
