"""Convolutions with fewer products and copies than stock's. They change only the order of the sums.

Weights are derived from the layer's own at each call, so nothing goes stale when those change.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import mkldnn

FRAMES, ROWS, COLUMNS = -3, -2, -1
_TORCH_ONEDNN_THRESHOLD = 20480
"""For a batch of one, torch takes oneDNN only if channels times frames times rows is above this."""
_MIN_ONEDNN_OUTPUTS = 128
"""For fewer output positions, torch's own kernel can be the faster."""
_WIDENED_CHANNELS = 128


def layout_for(maps: Tensor) -> torch.memory_format:
    """Channels-last, in which cuDNN and oneDNN convolve. Any other they convert before and after each call."""
    return torch.channels_last if maps.ndim == 4 else torch.channels_last_3d


def channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=layout_for(maps))


def is_channels_last(maps: Tensor) -> bool:
    return maps.ndim in (4, 5) and maps.stride(1) == 1 and maps.shape[1] > 1


def convolve(maps: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int] = (0, 0)) -> Tensor:
    """A convolution of pictures or clips, with rows and columns padded by zeros. One frame takes the 2D kernel."""
    if _has_larger_weights(maps, weight):
        return channels_last(_convolve(maps.contiguous(), weight, bias, padding))
    return _convolve(maps, weight, bias, padding)


def _has_larger_weights(maps: Tensor, weight: Tensor) -> bool:
    """For channels-last maps a CPU copies the weights into that layout at each call, so small maps change instead."""
    is_eager_on_a_cpu = maps.is_cpu and not torch.compiler.is_compiling()
    return is_eager_on_a_cpu and is_channels_last(maps) and weight.numel() > maps.numel()


def _convolve(maps: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
    if maps.ndim == 4:
        return F.conv2d(maps, weight, bias, padding=padding)
    if maps.shape[FRAMES] == 1:
        return F.conv2d(maps.squeeze(FRAMES), weight.squeeze(FRAMES), bias, padding=padding).unsqueeze(FRAMES)
    if _would_miss_onednn(maps, weight):
        return channels_last(F.conv3d(maps.to_mkldnn(), weight, bias, padding=(0, *padding)).to_dense())
    if bias is not None and _is_faster_widened(maps, weight):
        widened = F.pad(weight, (0, 0) * 4 + (0, _WIDENED_CHANNELS - len(weight)))
        return F.conv3d(maps, widened, padding=(0, *padding))[:, : len(weight)] + bias.view(-1, 1, 1, 1)
    return F.conv3d(maps, weight, bias, padding=(0, *padding))


def _is_faster_widened(clip: Tensor, weight: Tensor) -> bool:
    """For Wan's 96 output channels on an H100, cuDNN picks a kernel that takes up to twice as long as that for 128."""
    return clip.is_cuda and len(weight) == 96 and torch.cuda.get_device_capability(clip.device) == (9, 0)


def _would_miss_onednn(clip: Tensor, weight: Tensor) -> bool:
    """Whether torch would take its own CPU kernel where oneDNN's is up to 4 times as fast, as in a clip's strip."""
    is_plain = clip.is_cpu and clip.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not is_plain or torch.compiler.is_compiling() or not (mkldnn.is_available() and mkldnn.enabled):
        return False
    outputs = (clip.shape[FRAMES] - weight.shape[FRAMES] + 1) * clip.shape[ROWS] * clip.shape[COLUMNS]
    is_under_threshold = len(clip) == 1 and clip.numel() <= _TORCH_ONEDNN_THRESHOLD * clip.shape[COLUMNS]
    return is_under_threshold and outputs >= _MIN_ONEDNN_OUTPUTS


def causal_after_zeros(conv: Any, frames: Tensor, history: Tensor | None, padding: tuple[int, int]) -> Tensor:
    """A causal convolution, with zeros before the `history`. Taps that would read only zeros are left out."""
    if history is not None:
        frames = torch.cat([channels_last(history.to(frames.device)), channels_last(frames)], FRAMES)
    outputs = frames.shape[FRAMES] - (0 if history is None else history.shape[FRAMES])
    taps = min(conv.weight.shape[FRAMES], frames.shape[FRAMES])
    if zeros := taps - 1 + outputs - frames.shape[FRAMES]:
        frames = F.pad(frames, (0, 0, 0, 0, zeros, 0))
    return convolve(channels_last(frames), conv.weight[:, :, -taps:], conv.bias, padding)


def after_repeated_frames(conv: Any, frames: Tensor, before: int, mode: str) -> Tensor:
    """A 3x3x3 convolution of a clip whose first frame is repeated `before` times, and its last for the rest.

    `mode` says how the rows and columns are padded. All the taps of a single frame read that frame, so they are added.
    """
    weight, repeats = conv.weight, (before, 2 - before)
    if frames.shape[FRAMES] == 1:
        weight, repeats = weight.sum(FRAMES, keepdim=True), (0, 0)
    return convolve(padded(frames, repeats, mode), weight, conv.bias, (1, 1) if mode == "zeros" else (0, 0))


def padded(frames: Tensor, repeats: tuple[int, int], mode: str) -> Tensor:
    """A clip in channels-last, with its first and last frames repeated, after one copy.

    Unless `mode` is "zeros", which a convolution pads itself, it also gets a border that replicates or reflects.
    """
    (before, after), border = repeats, int(mode != "zeros")
    batch, channels, count, rows, columns = frames.shape
    shape = batch, channels, before + count + after, rows + 2 * border, columns + 2 * border
    whole = _empty(frames, shape)
    inner = whole.narrow(ROWS, border, rows).narrow(COLUMNS, border, columns)
    inner[:, :, before : before + count] = frames
    inner[:, :, :before] = frames[:, :, :1]
    inner[:, :, before + count :] = frames[:, :, -1:]
    if border:
        source = 2 if mode == "reflect" else 1
        for dim in ROWS, COLUMNS:
            whole.select(dim, 0).copy_(whole.select(dim, source))
            whole.select(dim, -1).copy_(whole.select(dim, -1 - source))
    return whole


def convolve_upsampled(conv: Any, maps: Tensor, sizes: dict[int, int], padding: tuple[int, int]) -> Tensor:
    """A convolution with 3 taps of what nearest upsampling would double, computed from the small maps.

    Two neighbouring taps always read the same value there, so their weights are added: the first two for an odd
    output, and the last two for an even one. Each parity then has 2 taps. In 2D that leaves 4/9 of the products.

    Args:
        sizes: The output's size in each doubled dimension. `maps` is padded by 1 there, or else `padding` says so.
    """
    weight = conv.weight.float() if conv.weight.element_size() < 4 else conv.weight
    for dim in sizes:
        first, middle, last = weight.unbind(dim)
        weight = torch.cat([torch.stack([first, middle + last], dim), torch.stack([first + middle, last], dim)])
    parities = list(itertools.product((0, 1), repeat=len(sizes)))
    bias = None if conv.bias is None else conv.bias.repeat(len(parities))
    by_parity = convolve(maps, weight.to(conv.weight.dtype), bias, padding).chunk(len(parities), 1)
    output = _empty(by_parity[0], [sizes.get(dim, by_parity[0].shape[dim]) for dim in range(-maps.ndim, 0)], maps)
    for values, parity in zip(by_parity, parities, strict=True):
        place = output
        for dim, start in zip(reversed(sizes), parity, strict=True):
            place = place.movedim(dim, 0)[start::2].movedim(0, dim)
            values = values.narrow(dim, start, place.shape[dim])
        place.copy_(values)
    return output


def _empty(like: Tensor, shape: Any, layout_of: Tensor | None = None) -> Tensor:
    """New maps in channels-last, unless `layout_of` has another layout."""
    keeps_layout = layout_of is not None and not is_channels_last(layout_of)
    layout = torch.contiguous_format if keeps_layout else layout_for(like)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)
