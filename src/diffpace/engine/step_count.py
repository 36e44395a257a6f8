"""Which inference step a call of the scheduler belongs to."""

from typing import Any


class StepCounter:
    """Groups a scheduler's calls into inference steps, as the progress bar of a diffusers pipeline does.

    Most schedulers are called once a step. For 3 steps, Heun's 5 calls belong to the steps 0 0 1 1 2, and PNDM's 4
    calls to 0 0 1 2. Calls are numbered through the whole generation, and steps within the running loop.
    """

    def __init__(self, pipeline: Any) -> None:
        self._pipeline, self._scheduler = pipeline, getattr(pipeline, "scheduler", None)
        self.first_call = 0
        """That of the running loop."""

    def total(self) -> int | None:
        """The steps of the running loop, once it has begun. Image to image runs fewer than the scheduler has."""
        calls = self._calls_in_loop()
        return None if calls is None else self.steps_in(self.first_call + calls)

    def is_past_the_end(self, call: int) -> bool:
        """Whether the running loop has used all its timesteps before that call."""
        calls = self._calls_in_loop()
        return calls is not None and 0 < calls <= call - self.first_call

    def locate(self, call: int) -> tuple[int, int]:
        """The step of the scheduler's n-th call, and how many calls that step has had before."""
        call, order, extra = call - self.first_call, getattr(self._scheduler, "order", 1), self._extra_calls()
        return (0, call) if call < order + extra else divmod(call - extra, order)

    def steps_in(self, calls: int) -> int:
        """How many steps of the running loop the generation's first calls have reached."""
        return self.locate(calls - 1)[0] + 1 if calls > self.first_call else 0

    def _calls_in_loop(self) -> int | None:
        if (timesteps := getattr(self._scheduler, "timesteps", None)) is None:
            return None
        calls = len(timesteps) - (getattr(self._scheduler, "begin_index", None) or 0)
        of_pipeline = getattr(self._pipeline, "num_timesteps", None)
        return min(calls, of_pipeline) if isinstance(of_pipeline, int) else calls

    def _extra_calls(self) -> int:
        """Those of a multistep method's start. The pipeline sets the timesteps during its call, so read them late."""
        steps = getattr(self._scheduler, "num_inference_steps", None)
        timesteps = getattr(self._scheduler, "timesteps", None)
        if not isinstance(steps, int) or timesteps is None:
            return 0
        return max(len(timesteps) - steps * getattr(self._scheduler, "order", 1), 0)
