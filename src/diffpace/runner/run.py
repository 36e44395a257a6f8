"""`run`: one generation under one plan."""

from pathlib import Path

from diffpace.plan import Plan
from diffpace.report.progress import Display
from diffpace.results import files
from diffpace.results.schema import Result
from diffpace.runner.bench import begin_result
from diffpace.runner.judging import read_case
from diffpace.runner.request import Job, Request
from diffpace.runner.session import lead


def run(request: Request, plan: Plan, out: Path | None, display: Display) -> Result | None:
    """None on the ranks of torchrun that only follow."""
    with lead(request, [plan], display) as session:
        if session is None:
            return None
        request, shape = session.request, session.request.shapes[0]
        if out is not None:
            for path in files.numbered(out, shape.batch):
                files.check_picture_file(path, video=session.findings.makes_video or shape.frames is not None)
            files.make_folder(out.parent)
        session.fetch_weights()
        [(job, outcome)] = session.outcomes(Job(task="measure", request=request, plan=str(plan)))
        case, pictures = read_case(job, shape, outcome, display)
        if pictures is not None and case.status == "ok":
            paths = files.numbered(out or files.dated_folder() / "image.png", len(pictures))
            for picture, path in zip(pictures, paths, strict=True):
                files.write_picture(picture, path)
            case.outputs = list(map(str, paths))
            if case.approximate:
                case.warnings.append("This plan is approximate. diffpace bench measures what it costs in quality.")
        result = begin_result(session, None)
        result.cases = [case]
        return result
