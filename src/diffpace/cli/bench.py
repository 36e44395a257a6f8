from pathlib import Path
from typing import Annotated

from diffpace.cli.options import Baseline, Json, ModelName, Options, ProfileOptions, at_least, repeated
from diffpace.errors import InputError
from diffpace.plan import Plan
from diffpace.runner import forking
from diffpace.runner.request import DEFAULT_MODEL


def bench(
    model: ModelName = DEFAULT_MODEL,
    /,
    *,
    plan: Annotated[list[str] | None, repeated()] = None,
    out: Path | None = None,
    baseline: Baseline = None,
    no_baseline: bool = False,
    warmup: int = 1,
    repeat: int = 3,
    json: Json = False,
    options: Options | None = None,
    profile_options: ProfileOptions | None = None,
) -> int:
    """Time plans beside stock diffusers, and check their pictures against its own.

    Example: `diffpace bench black-forest-labs/FLUX.1-dev --plan ulysses=2 --plan tp=2 --size 1024 --profile`

    Parameters
    ----------
    plan
        A plan such as ulysses=2 or tp=2,cfg=2. Repeat it for several.
    out
        The folder for result.json, images and traces. Default: a new one under runs/.
    no_baseline
        Run only the plans, and check no picture.
    warmup
        Runs before the timed ones. The very first is reported apart.
    repeat
        Timed runs.
    """
    at_least("warmup", warmup, 0)
    at_least("repeat", repeat, 1)
    if baseline and no_baseline:
        raise InputError("--baseline and --no-baseline contradict each other. Keep one.")
    plans = [Plan.parse(text) for text in plan or []]
    profiling = (profile_options or ProfileOptions()).profiling()
    request = (options or Options()).request(
        model, several_sizes=True, warmup=warmup, repeat=repeat, profiling=profiling
    )
    forking.warm_up()

    from diffpace.report.bench import output_console, print_bench
    from diffpace.report.progress import Display
    from diffpace.results.files import to_json
    from diffpace.runner import bench as runner

    finished = runner.bench(request, plans, out, Display(), baseline=baseline, compare=not no_baseline)
    if finished is None:
        return 0
    result, folder = finished
    if json:
        print(to_json(result))
    else:
        print_bench(output_console(), result, folder)
    return runner.exit_status(result)
