"""The command line. Each command has a file of its own and returns its exit status."""

import os
import sys
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from diffpace.cli import analyze, bench, calibrate, estimate, run, tune, verify
from diffpace.errors import CaseError, InputError

app = App(
    name="diffpace",
    help="Run diffusers pipelines across devices, see where the time goes, and check that the picture is still right.",
    version=lambda: version("diffpace"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(run.run, sort_key=0)
app.command(bench.bench, sort_key=1)
app.command(verify.verify, sort_key=2)
app.command(analyze.analyze, sort_key=3)
app.command(estimate.estimate, sort_key=4)
app.command(calibrate.calibrate, sort_key=5)
app.command(tune.tune, sort_key=6)


def run_command(arguments: list[str]) -> int:
    """Exit status: 0 done; 1 a case or a check failed; 2 the input was refused; 130 interrupted."""
    try:
        return app(arguments, exit_on_error=False, print_error=False) or 0
    except (CycloptsError, InputError, CaseError) as error:
        # Under torchrun every process reads the same options. One tells, and the others must not end it before then.
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
            return 0
        print(f"diffpace: {error}", file=sys.stderr)
        return 1 if isinstance(error, CaseError) else 2
    except KeyboardInterrupt:
        return 130


def main() -> None:
    import diffpace.runner.quiet  # noqa: F401

    sys.exit(run_command(sys.argv[1:]))
