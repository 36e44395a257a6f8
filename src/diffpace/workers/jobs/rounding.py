"""What 16-bit rounding does to a model, measured by running it again with other last bits (Monte Carlo arithmetic).

An exact plan changes the order of sums, and so the last bit of matmuls, attention and norms. Changing those bits on
purpose shows how far a correct plan can land from the baseline. Unlike a run in fp32, it needs no second copy of the
weights, so it works for every model that the baseline can run at all.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffpace.engine.observers import Observer, observe
from diffpace.private.torch import addmm_activation
from diffpace.results import quality
from diffpace.results.exactness import Output
from diffpace.results.schema import Rounding
from diffpace.workers.request.outputs import pictures_of, sound_of

_REDUCTIONS = {
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.scaled_dot_product_attention, F.layer_norm, F.group_norm, F.rms_norm),
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, Tensor.matmul, Tensor.addmm_, addmm_activation),
}


class FirstPrediction(Observer):
    """Keeps what the scheduler is given at the first step: one denoiser call's output, before any error has grown."""

    def __init__(self) -> None:
        self._prediction: Tensor | None = None

    def predicted(self, prediction: Tensor) -> None:
        if self._prediction is None:
            self._prediction = prediction.detach().clone()

    def result(self) -> np.ndarray | None:
        """None for a pipeline that steps no scheduler."""
        return None if self._prediction is None else self._prediction.float().cpu().numpy()


class OtherLastBits(TorchFunctionMode):
    """Moves each 16-bit result of a reduction by at most one unit in the last place."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _REDUCTIONS and type(result) is Tensor and result.dtype in (torch.bfloat16, torch.float16):
            # The noise depends on the shape alone, so ranks that compute the same tensor still agree.
            generator = torch.Generator(result.device).manual_seed(self._seed)
            noise = result.new_empty(result.shape[-2:]).uniform_(-0.5, 0.5, generator=generator)
            result.addcmul_(result, noise, value=torch.finfo(result.dtype).eps)
        return result


def run_with_other_last_bits(generate: Callable[[], Any], seed: int) -> Output:
    first = FirstPrediction()
    with observe(first), torch.compiler.set_stance("force_eager"), OtherLastBits(seed):
        output = generate()
    return Output(pictures_of(output), first.result(), sound=sound_of(output))


def draws_for(images: int) -> int:
    """How many perturbed runs to make. A lone image gets two, since its error varies much from draw to draw."""
    return 2 if images == 1 else 1


def rounding_between(usual: Output, perturbed: list[Output]) -> Rounding | None:
    """The largest errors of the perturbed outputs against the usual one. None where they overflowed."""
    if not all(np.isfinite(other.pictures).all() for other in perturbed):
        return None
    picture = max(float(quality.relative_errors(other.pictures, usual.pictures).max()) for other in perturbed)
    calls = [error for other in perturbed if (error := other.call_error(usual)) is not None]
    sounds = [error for other in perturbed if (error := other.sound_error(usual)) is not None]
    return Rounding(picture=picture, call=max(calls, default=None), sound=max(sounds, default=None))
