"""Run diffusers pipelines across devices, see where the time goes, and check that the picture is still right."""

from diffpace.errors import PlanError

__all__ = ["PlanError"]
