"""The parts of a pipeline, or of a bare denoiser, that the techniques work on."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from diffpace.engine.instances import positional_names
from diffpace.errors import PlanError
from diffpace.families import family_of
from diffpace.families.description import Blocks, Family
from diffpace.families.paths import find


class Denoiser:
    """A model that runs at every step: a transformer, a UNet or a ControlNet."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name = name
        self.module = module
        self.family: Family | None = family_of(module)
        self.is_controlnet = name.startswith("controlnet")
        self.argument_names = positional_names(type(module).forward)
        self.attention: dict[str, Any] = {}
        self.find_attention()
        self._blocks: list[nn.Module] = []

    def find_attention(self) -> None:
        self.attention = {path: each for path, each in self.module.named_modules() if hasattr(each, "set_processor")}

    @property
    def title(self) -> str:
        return type(self.module).__name__

    def blocks(self) -> dict[str, tuple[nn.Module, Blocks]]:
        """By path. For a model of no family, the members of its outermost module lists."""
        lists = [name for name, child in self.module.named_children() if isinstance(child, nn.ModuleList)]
        described = self.family.blocks if self.family else [Blocks(f"{name}.*") for name in lists]
        return {path: (block, kind) for kind in described for path, block in find(self.module, kind.module).items()}

    def has_wrapped_blocks(self) -> bool:
        """As under group offloading, which has a block's weights in place only while it runs."""
        self._blocks = self._blocks or [block for block, _ in self.blocks().values()]
        return any("forward" in vars(block) for block in self._blocks)

    def foreign_processors(self) -> set[str]:
        """The classes of attention processor that its family does not know, and which may mix samples, as PAG's do."""
        known = {
            cls for kind in (self.family.attention if self.family else ()) for cls in (*kind.stock, kind.processor)
        }
        return {type(attn.processor).__name__ for attn in self.attention.values() if type(attn.processor) not in known}

    def label(self, path: str) -> str:
        """A block's name in traces and reports. The main denoiser's blocks go by their bare paths."""
        return path if self.name in ("transformer", "unet", "") else f"{self.name}.{path}"


@dataclass(frozen=True)
class Parts:
    pipeline: Any | None
    denoisers: list[Denoiser]
    encoders: dict[str, nn.Module]
    vae: nn.Module | None


def is_denoiser(component: str) -> bool:
    return component in ("prior", "decoder") or not {"transformer", "unet"}.isdisjoint(component.split("_"))


def parts_of(target: Any) -> Parts:
    if isinstance(target, nn.Module):
        return Parts(None, [Denoiser("", target)], {}, None)
    if not callable(target) or not isinstance(getattr(target, "components", None), dict):
        raise PlanError(f"diffpace takes a diffusers pipeline or a denoiser module, not a {type(target).__name__}.")
    modules = {name: part for name, part in target.components.items() if isinstance(part, nn.Module)}
    denoisers = [Denoiser(name, module) for name, module in modules.items() if is_denoiser(name)]
    if (control := modules.get("controlnet")) is not None:
        nets = find(control, "nets.*") or {"": control}
        # One of no family is left alone: it then runs whole on every rank, which is right.
        denoisers += [Denoiser(f"controlnet.{path}".rstrip("."), net) for path, net in nets.items() if family_of(net)]
    encoders = {name: module for name, module in modules.items() if name.startswith("text_encoder")}
    return Parts(target, denoisers, encoders, modules.get("vae"))
