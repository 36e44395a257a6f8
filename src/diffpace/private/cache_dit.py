"""Private names of cache-dit."""


def cache_statistics(model: object) -> list[tuple[list[int], dict[str, float]]]:
    """For each guidance branch of the last pipeline call: the steps that hit, and the distances by step."""
    branches = [
        (getattr(model, f"_{branch}cached_steps", []), getattr(model, f"_{branch}residual_diffs", {}))
        for branch in ("", "cfg_")
    ]
    return branches if any(branches[1]) else branches[:1]
