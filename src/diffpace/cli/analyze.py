"""``diffpace analyze``."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


def analyze(
    *paths: Path,
    layout: str | None = None,
    against: Annotated[list[Path] | None, Parameter(negative="")] = None,
    comm_kernel: Annotated[list[str] | None, Parameter(negative="")] = None,
    json: Annotated[bool, Parameter(negative="")] = False,
) -> int:
    """Say where the time went in profiler traces, who waited for whom, and what to try.

    Reads the traces of the PyTorch profiler (CUDA, ROCm, CPU), of Ascend and of JAX.

    Args:
        paths: The traces of one run: a file, several, or a folder with one for each rank.
        layout: Degrees of the axes, innermost first, as in tp=2,pp=2,dp=2. Names groups that the traces do not.
        against: The traces of an earlier run. Says which phases, layers and axes changed since.
        comm_kernel: A regular expression for kernels that communicate, besides the known ones. May be repeated.
        json: Print the whole analysis as one JSON document.
    """
    import msgspec

    from diffpace import traces

    analysis = traces.analyze(paths, layout=layout, against=against, comm_kernels=comm_kernel or ())
    if json:
        sys.stdout.flush()
        sys.stdout.buffer.write(msgspec.json.encode(analysis) + b"\n")
    else:
        from rich.console import Console

        from diffpace.report.analysis import print_analysis

        print_analysis(Console(), analysis)
    return 0
