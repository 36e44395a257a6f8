"""What a release offered must keep working. data/surface.txt lists it: add lines, and never remove one."""

import inspect
from pathlib import Path

import diffpace
from diffpace.cli import app
from diffpace.plan import KEYS

LISTED = Path(__file__).parent / "data" / "surface.txt"


def surface():
    for name in diffpace.__all__:
        yield f"diffpace.{name}"
        if inspect.isfunction(function := getattr(diffpace, name)):
            yield from (f"diffpace.{name}({each})" for each in inspect.signature(function).parameters)
    yield from (f"plan {key}" for key in KEYS)
    for command in (name for name in app if not name.startswith("-")):
        yield command
        arguments = (each for each in app[command].assemble_argument_collection() if not each.children)
        yield from (f"{command} {each.name}" for each in arguments)


def test_the_public_surface_is_the_listed_one():
    assert set(surface()) == set(LISTED.read_text().splitlines())
