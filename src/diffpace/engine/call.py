"""One call of a denoiser, as this rank runs it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from diffpace.engine.branches import Branch
from diffpace.engine.layout import SequenceLayout
from diffpace.engine.state import StateTable


class Step(NamedTuple):
    number: int
    """How often the scheduler has been called. It rises by one between two calls of a branch."""
    inference_step: int
    """Which of its loop's `num_inference_steps` this belongs to. Masks and warm-ups count these."""
    substep: int


@dataclass
class Call:
    step: Step
    branch: Branch
    """The guidance branch. Its state lasts from step to step."""
    layout: SequenceLayout | None = None
    """None where every rank has all the tokens."""
    state: StateTable = field(default_factory=StateTable)
    """What lasts for this call only."""
    is_trial: bool = False
    """The model is running only to prove something, and its output will be dropped."""
