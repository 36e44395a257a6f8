"""Which guidance branch a denoiser call continues, for the techniques that carry state from step to step.

Counting calls fails when guidance covers only some steps. So a call continues the branch whose prompt is the very
same tensor. Only where a pipeline makes its prompts anew at each step does the order of the calls decide.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from diffpace.engine.instances import shapes_of
from diffpace.private.torch import identity_of


@dataclass(eq=False)
class Branch:
    outline: list[object]
    """Its shapes, and its lists of numbers, such as the blocks that it skips."""
    prompt: Tensor | None = None
    """Held, so that no other tensor can take its address."""
    identity: object = None
    keeps_its_prompt: bool = False
    step: int = -1
    """When it was last called."""
    owner: int | None = None
    """Its index on the cfg axis, where each branch is a call of its own. That rank alone has its whole history."""
    state: Any = None
    """The technique's."""


def continued_branch(branches: list[Branch], step: int, sample: Tensor, arguments: dict[str, Any]) -> Branch:
    """The branch that a call continues, which is added to the list if it is new."""
    prompt = given if isinstance(given := arguments.get("encoder_hidden_states"), Tensor) else None
    numbers = [list(each) for each in arguments.values() if isinstance(each, list | tuple) and _are_numbers(each)]
    outline: list[object] = [shapes_of([sample, prompt]), numbers]
    identity = None if prompt is None else identity_of(prompt)
    free = [branch for branch in branches if branch.step < step and branch.outline == outline]
    if branch := next((each for each in free if each.identity == identity), None):
        branch.keeps_its_prompt = True
    elif not (branch := next((each for each in free if not each.keeps_its_prompt), None)):
        branches.append(branch := Branch(outline))
    branch.prompt, branch.identity, branch.step = prompt, identity, step
    return branch


def _are_numbers(items: Sequence[Any]) -> bool:
    return all(isinstance(item, int) for item in items)
