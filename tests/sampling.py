"""Which cases of a large matrix run without --all."""

import hashlib
import math
import subprocess
from pathlib import Path

_ALWAYS_COVERED = ("plan", "family")


def commit():
    """Empty outside a git checkout."""
    try:
        found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True, text=True)
    except FileNotFoundError:
        return ""
    return found.stdout.strip()


def sample(cases, one_in=1, at_most=math.inf, salt=""):
    """`cases` maps each case's name to its parameters. Returns the names of about one in so many.

    They are taken in the order of a hash, since every n-th would fall in step with a parameter and miss most of its
    values. Each value of each parameter is among them. A lone parameter is sampled, unless it is a plan or a family.
    `at_most` cuts the sample short, for cases that take seconds each; those kept still differ as much as they can.
    Another `salt` gives another sample.
    """
    values = {
        name: {(key, repr(value)) for key, value in parameters.items() if len(parameters) > 1 or key in _ALWAYS_COVERED}
        for name, parameters in cases.items()
    }
    left = sorted(cases, key=lambda name: hashlib.sha256(f"{salt}{name}".encode()).digest())
    uncovered, chosen = set().union(*values.values()), set()
    while len(chosen) < at_most and (uncovered or len(chosen) < math.ceil(len(cases) / one_in)):
        best = max(left, key=lambda name: len(values[name] & uncovered))
        left.remove(best)
        chosen.add(best)
        uncovered -= values[best]
    return chosen
