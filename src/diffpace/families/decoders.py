"""The VAE decoders that can work in horizontal strips.

In each, only three kinds of module look beyond a pixel: 3x3 convolutions with zero padding, group norms and attention.
"""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Decoder:
    classes: tuple[str, ...]
    attention: str
    """The pattern of the attention modules, within `vae.decoder`."""


DECODERS = (
    Decoder(("AutoencoderKL", "AutoencoderKLFlux2"), attention="mid_block.attentions.*"),
    Decoder(("AutoencoderKLWan", "AutoencoderKLQwenImage"), attention="**.attentions.*"),
)


def describe_decoder(vae: nn.Module) -> Decoder | None:
    return next((decoder for decoder in DECODERS if type(vae).__name__ in decoder.classes), None)
