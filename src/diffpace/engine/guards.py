"""Refusals after `apply`: changes to a model that would make it silently wrong."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import nn

from diffpace.engine.check import check_no_rival
from diffpace.engine.instances import override
from diffpace.engine.parts import Denoiser
from diffpace.engine.tokens import TokenHooks
from diffpace.errors import PlanError

_SAVE = "cannot be saved: the plan has divided or quantized its weights. Save it before diffpace.apply."
_ADAPT = "has divided or quantized weights, so it takes no adapter. Load and fuse the adapter before diffpace.apply."
_NEEDS_WHOLE_WEIGHTS = {
    **dict.fromkeys(("save_pretrained", "push_to_hub"), _SAVE),
    **dict.fromkeys(("load_lora_weights", "load_lora_adapter", "add_adapter", "load_adapter"), _ADAPT),
    **dict.fromkeys(("load_ip_adapter", "fuse_lora", "unfuse_lora"), _ADAPT),
    "fuse_qkv_projections": "has divided or quantized weights, so its projections cannot be fused. Leave the call out.",
}


def forbid_whole_weight_methods(instance: object, *, only_saving: bool = False) -> None:
    def refusal(reason: str) -> Any:
        def refuse(self: object, *args: Any, **kwargs: Any) -> NoReturn:
            raise PlanError(f"This {type(self).__name__} {reason}")

        return refuse

    methods = {name: why for name, why in _NEEDS_WHOLE_WEIGHTS.items() if why == _SAVE or not only_saving}
    override(instance, **{name: refusal(why) for name, why in methods.items() if hasattr(instance, name)})


@dataclass
class Seal:
    """What `apply` put into a denoiser, checked before each call and so before anything is sent."""

    model: Denoiser
    processors: dict[str, tuple[Any, object]] = field(default_factory=dict)
    token_hooks: TokenHooks | None = None
    _shares: list[tuple[str, nn.Module, str, nn.Module]] = field(default_factory=list)

    def add_shares(self, divided: dict[str, nn.Module]) -> None:
        for path, module in divided.items():
            parent, _, name = path.rpartition(".")
            self._shares.append((path, self.model.module.get_submodule(parent), name, module))

    def check(self, arguments: dict[str, Any]) -> None:
        check_no_rival(self.model)
        if self.token_hooks:
            self.token_hooks.follow_replacements()
        for name in self.model.family.unsupported if self.model.family else ():
            if arguments.get(name) is not None:
                raise PlanError(f"{self.model.title} cannot take {name} under this plan. Use the plan single.")
        for path, (attn, processor) in self.processors.items():
            if attn.processor is not processor:
                raise PlanError(
                    f"The processor of {path} was replaced after diffpace.apply, by one that sees only this rank's "
                    "share. Leave the processors as they are, or use dp."
                )
        for path, parent, name, module in self._shares:
            if getattr(parent, name) is not module:
                raise PlanError(
                    f"{path} was replaced or given an adapter after its weights were divided. Do that first."
                )
