"""Ranks that share an image must start from the same noise and be asked for the same thing."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from diffpace.engine.instances import leaves, map_leaves, shapes_of
from diffpace.engine.mesh import Mesh
from diffpace.errors import PlanError

_SAMPLES = 256
_NOISE_TOLERANCE = 0.1
"""Unlike GPUs round a VAE's latents differently, by a few per cent in 16 bits. Other noise is 141% away."""


@contextmanager
def shared_noise(mesh: Mesh, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Give every rank the first one's random state for a pipeline call. Yields the arguments that must be replaced."""
    if mesh.team.size == 1:
        yield {}
        return
    _check_arguments(mesh, arguments)
    defaults = _default_generators()
    own_states = [generator.get_state() for generator in defaults]
    _share_states(mesh, defaults + [leaf for leaf in leaves(arguments) if isinstance(leaf, torch.Generator)])
    latents = arguments.get("latents")
    try:
        if isinstance(latents, Tensor):
            yield {"latents": mesh.team.broadcast(latents.to(mesh.device, copy=True)).to(latents.device)}
        else:
            yield {}
    finally:
        if mesh.team.index > 0:
            for generator, state in zip(defaults, own_states, strict=True):
                generator.set_state(state)


def share_default_generators(mesh: Mesh) -> None:
    """For a bare denoiser, whose noise is drawn by code that the engine never sees."""
    if mesh.team.size > 1:
        _share_states(mesh, _default_generators())


def check_noise(mesh: Mesh, arguments: dict[str, Any], sample: Tensor) -> None:
    """Refuse, on every rank, a denoiser call whose shapes or noise differ between them. Waits for the device."""
    if mesh.team.size == 1 or sample.is_meta:
        return
    shapes = shapes_of(arguments)
    picks = torch.linspace(0, sample.numel() - 1, _SAMPLES, dtype=torch.float64, device=sample.device).long()
    values = sample.flatten()[picks].to(mesh.device, torch.float64)
    rows = mesh.team.stack(torch.cat([values, values.new_tensor([_digest(shapes)])])).cpu()
    values, digests = rows[:, :-1], rows[:, -1]
    differs = (digests != digests[0]) | ((values - values[0]).norm(dim=1) > _NOISE_TOLERANCE * values[0].norm())
    if differs.any():
        raise PlanError(
            f"Ranks {_pair(mesh, differs)} called the denoiser with different noise or shapes. "
            "Give every rank the same inputs and seed, or apply the plan to the pipeline, which shares its noise."
        )


def _check_arguments(mesh: Mesh, arguments: dict[str, Any]) -> None:
    asked = {name: value for name, value in sorted(arguments.items()) if not name.startswith("callback")}
    digests = mesh.team.stack(torch.tensor(_digest(map_leaves(_outline, asked)), device=mesh.device)).cpu()
    if (differs := digests != digests[0]).any():
        raise PlanError(
            f"Ranks {_pair(mesh, differs)} called the pipeline with different arguments. "
            "Every rank must make the same call; for several prompts, give each the whole list under dp."
        )


def _outline(_: str, leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape)
    if isinstance(leaf, torch.Generator):
        return leaf.device.type
    return leaf if isinstance(leaf, str | int | float | None) else type(leaf).__name__


def _digest(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def _pair(mesh: Mesh, differs: Tensor) -> str:
    return f"{mesh.team.ranks[0]} and {mesh.team.ranks[int(differs.nonzero()[0])]}"


def _default_generators() -> list[torch.Generator]:
    if not torch.cuda.is_available():
        return [torch.default_generator]
    index = torch.cuda.current_device()  # this also initialises the list below
    return [torch.default_generator, torch.cuda.default_generators[index]]


def _share_states(mesh: Mesh, generators: list[torch.Generator]) -> None:
    states = [generator.get_state() for generator in generators]
    shared = mesh.team.broadcast(torch.cat(states).to(mesh.device)).cpu()
    for generator, state in zip(generators, shared.split([len(state) for state in states]), strict=True):
        generator.set_state(state.clone())  # a state must start its own storage
