from pathlib import Path

from diffpace.cli.options import Json


def compare(before: Path, after: Path, /, *, fail_above: str | None = None, json: Json = False) -> int:
    """Say what changed between two runs, and whether that is more than noise.

    Example: `diffpace compare runs/main runs/branch --fail-above 5%`

    Parameters
    ----------
    before
        The folder of a bench or a tune, MaxDiffusion's metrics.json, or ColossalAI's log.
    after
        The run to judge against it.
    fail_above
        Exit with status 1 for a significant loss of speed, memory or quality above this, such as 5%.
    """
    from diffpace.report.comparison import print_comparison
    from diffpace.report.terminal import output_console
    from diffpace.results import comparison
    from diffpace.results.files import to_json
    from diffpace.results.stored import open_result
    from diffpace.results.typed import read_percentage

    limit = None if fail_above is None else read_percentage(fail_above, "--fail-above")
    compared = comparison.compare(open_result(before), open_result(after), limit)
    if json:
        print(to_json(compared))
    else:
        print_comparison(output_console(), compared, str(before), str(after))
    return 1 if compared.passed is False else 0
