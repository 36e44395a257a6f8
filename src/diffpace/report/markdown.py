"""A report as Markdown, for a pull request or an issue."""

import re
from collections.abc import Iterable, Iterator

from diffpace.report import analysis_tables
from diffpace.report.answer import Answer, answer, answer_of_analysis, describe_ranks
from diffpace.report.case_tables import cases_table, front_table, remarks
from diffpace.report.profiles import Profile
from diffpace.report.words import Section, command_text, describe_environment, describe_run, visible
from diffpace.results.cases import by_size
from diffpace.results.schema import Result
from diffpace.results.search import Search
from diffpace.traces.units import format_time

# An underscore inside a word is text already. The last alternatives are what GitHub makes links and emoji of.
_MARKUP = re.compile(r"[\\`*\[\]<>|#~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S*[:/])|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?= )")


def result_as_markdown(result: Result) -> str:
    blocks = [*_lead(answer(result), describe_run(result))]
    if isinstance(result, Search):
        blocks += [f"The plan:\n\n{_code(result.best)}"] if result.best else []
        blocks += _table(front_table(result))
    for cases in by_size(result.cases):
        blocks += [*_table(cases_table(cases)), _bullets(remark for _, remark in remarks(cases))]
    blocks += [_bullets(f"Warning: {warning}" for warning in result.warnings), "## Environment"]
    blocks.append(_bullets(f"{name}: {fact}" for name, fact in describe_environment(result).items()))
    return _document(blocks, result.command)


def analysis_as_markdown(profile: Profile) -> str:
    blocks = [*_lead(answer_of_analysis(profile)._replace(details=[]), describe_ranks(profile))]
    for number, each in enumerate(profile.findings, 1):
        saving = f"up to {format_time(each.saving_us)} to save"
        blocks.append(f"{number}. **{_text(each.title)}**: {saving}. {_text(each.evidence)} {_text(each.advice)}")
    blocks += [block for section in analysis_tables.tables(profile) for block in _table(section)]
    return _document([*blocks, _bullets(f"Warning: {warning}" for warning in profile.warnings)], profile.command)


def _document(blocks: list[str], command: list[str] | None) -> str:
    return "\n\n".join(filter(None, [*blocks, _code(command_text(command), "sh") if command else ""])) + "\n"


def _lead(lead: Answer, subject: str) -> Iterator[str]:
    yield f"# {_text(lead.headline)}"
    yield _text(" ".join([f"{subject}.", *lead.details]))


def _table(section: Section) -> list[str]:
    if not (columns := section.columns):
        return []
    lines = [
        [_text(column) for column in columns],
        ["---" if section.holds_text(column) else "---:" for column in columns],
        *([_text(row[column] or "") for column in columns] for row in section.rows),
    ]
    return [f"## {_text(section.title)}", "\n".join(f"| {' | '.join(line)} |" for line in lines), _text(section.note)]


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {_text(item)}" for item in items)


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", visible(text).strip())


def _code(text: str, language: str = "") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    lines = visible(text, keep="\n")
    return f"{fence}{language}\n{lines}\n{fence}"
