"""Patterns that name submodules, such as ``transformer_blocks.*.attn.to_{q,k,v}``.

Within a segment ``*`` matches any text and ``{a,b}`` either word. The segment ``**`` matches any depth, ``-1`` is the
last child, and the empty pattern is the model itself.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import nn


def find(model: nn.Module, pattern: str) -> dict[str, nn.Module]:
    """The matching modules, by their paths."""
    return {
        ".".join(path): module
        for plain in _expand(pattern)
        for path, module in _walk(model, plain.split(".") if plain else [], ())
    }


def _expand(pattern: str) -> list[str]:
    choice = re.search(r"\{([^{}]*)\}", pattern)
    if choice is None:
        return [pattern]
    before, after = pattern[: choice.start()], pattern[choice.end() :]
    return [plain for word in choice[1].split(",") for plain in _expand(before + word + after)]


def _walk(module: nn.Module, segments: list[str], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], nn.Module]]:
    if not segments:
        yield path, module
        return
    segment, *rest = segments
    children = list(module.named_children())
    if segment == "**":
        yield from _walk(module, rest, path)
        rest = segments
    elif segment == "-1":
        children = children[-1:]
    else:
        children = [(name, child) for name, child in children if fnmatchcase(name, segment)]
    for name, child in children:
        yield from _walk(child, rest, (*path, name))
