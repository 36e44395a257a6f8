"""The command line. Each command has a file of its own and returns its exit status."""

import sys
from importlib.metadata import version

from cyclopts import App, CycloptsError

from diffpace.errors import InputError

app = App(
    name="diffpace",
    help="Run diffusers pipelines across devices, see where the time goes, and check that the picture is still right.",
    version=lambda: version("diffpace"),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)


def run_command(arguments: list[str]) -> int:
    """Exit status: 0 done; 1 a case or a check failed; 2 the input was refused; 130 interrupted."""
    try:
        return app(arguments, exit_on_error=False, print_error=False) or 0
    except (CycloptsError, InputError) as error:
        print(f"diffpace: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def main() -> None:
    sys.exit(run_command(sys.argv[1:]))
