"""Prompt files: lines of text, a table with a column of prompts, JSON or JSON Lines."""

import csv
import io
from pathlib import Path
from typing import Any

from diffpace.errors import InputError
from diffpace.results.typed import fold, read_json_values, read_text

_HEADINGS = (("prompt", "prompts"), ("caption", "captions", "text", "prompt_text", "text_prompt", "positive_prompt"))
"""The second kind counts only where there is none of the first."""
_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\x1f"
_TITLE_LINES = 20


def read_prompts(path: Path) -> list[str]:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".parquet", ".docx", ".rtf", ".yaml", ".yml", ".toml"):
        raise InputError(f"{path} is not text, CSV, TSV, JSON or JSON Lines. Save the prompts as one of those.")
    text = read_text(path)
    begins_as_json = "".join(text[:200].split()).startswith(('{"', '["', '[{"'))
    if suffix in (".json", ".jsonl", ".ndjson") or begins_as_json:
        prompts = [prompt for value in read_json_values(path) for prompt in _from_json(value, path)]
    elif suffix in (".csv", ".tsv", ".tab"):
        prompts = _from_table(text, path, _DELIMITERS)
    elif _find_header(text, "\t"):  # a spreadsheet's "Unicode text"
        prompts = _from_table(text, path, "\t")
    else:
        prompts = _from_lines(text)
    prompts = [prompt.strip(" \t\n\xa0\ufeff") for prompt in prompts]
    if not any(prompts):
        raise InputError(f"{path} holds no prompt.")
    return [prompt for prompt in prompts if prompt]


def _from_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if not line.lstrip().startswith("# ")]


def _named(names: list[str]) -> list[int]:
    """The places of the names that could head prompts."""
    by_kind = ([place for place, name in enumerate(names) if fold(name) in kind] for kind in _HEADINGS)
    return next(filter(None, by_kind), [])


def _find_header(text: str, delimiters: str) -> tuple[int, str] | None:
    """The header's line and its delimiter. A title can be a heading too, so the line with the most columns wins."""
    found = []
    for number, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES]):
        for delimiter in delimiters:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            alone = len(cells) == 1
            # In a text file, only a first line that says "prompt" is not itself a prompt.
            if alone and delimiters == "\t" and (number or fold(line) not in _HEADINGS[0]):
                continue
            if places := _named(cells):
                rank = fold(cells[places[0]]) in _HEADINGS[0], sum(bool(cell.strip()) for cell in cells), -number
                found.append((rank, number, _NO_DELIMITER if alone else delimiter))
    return max(found)[1:] if found else None


def _from_table(text: str, path: Path, delimiters: str) -> list[str]:
    if not text.strip():
        return []
    if not (start := _find_header(text, delimiters)):
        raise InputError(
            f"{path} has no column headed prompt, caption or text. "
            f"Its first line is {text.strip()[:200].splitlines()[0]!r}.\n"
            "Add that heading, or name the file .txt if each whole line is a prompt."
        )
    skipped, delimiter = start
    (_, header), *rows = _rows(text.split("\n", skipped)[-1], delimiter, path, skipped)
    if not (places := _named(header)):  # it was found in a line read alone, and with its quotation marks forgiven
        raise InputError(f"{path}, line {skipped + 1}: a quotation mark is not closed. Close it, or remove it.")
    column, *others = places
    if others:
        raise InputError(f"{path} has prompts under both {header[column]!r} and {header[others[0]]!r}. Keep one.")
    prompts = []
    for line, row in rows:
        if not "".join(row).strip() or [*map(fold, row)] == [*map(fold, header)]:
            continue
        if "".join(row[len(header) :]).strip():
            raise InputError(
                f"{path}, line {line}: {len(row)} cells under {len(header)} headings. "
                f"Put a prompt that holds {delimiter!r} in double quotes."
            )
        if column >= len(row) or not row[column].strip():
            raise InputError(f"{path}, line {line}: nothing under {header[column]!r}. Fill it in, or remove the line.")
        prompts.append(row[column])
    return prompts


def _rows(text: str, delimiter: str, path: Path, skipped: int) -> list[tuple[int, list[str]]]:
    """Each row with the line that it ends on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return [(skipped + reader.line_num, row) for row in reader]
    except csv.Error as error:
        if delimiter in ("\t", _NO_DELIMITER):  # here a quotation mark is commonly just part of a prompt
            return [(number, line.split(delimiter)) for number, line in enumerate(text.split("\n"), skipped + 1)]
        raise InputError(
            f"{path}, line {skipped + reader.line_num}: {error}. "
            "Put a prompt that holds quotation marks in double quotes, and write each of its own twice."
        ) from None


def _from_json(value: Any, path: Path) -> list[str]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        return [prompt for item in value for prompt in _from_json(item, path)]
    if not isinstance(value, dict):
        raise InputError(f"{path} has {'null' if value is None else value} where a prompt should be. Prompts are text.")
    keys = list(value)
    # Without a heading, the one list in an object holds the records, as in {"data": [{"prompt": ...}]}.
    records = [key for key in keys if isinstance(value[key], list) and all(isinstance(v, dict) for v in value[key])]
    chosen = [keys[place] for place in _named(keys)] or records
    if len(chosen) > 1:
        raise InputError(f"{path} could have its prompts under {chosen[0]!r} or {chosen[1]!r}. Keep one.")
    if not chosen:
        raise InputError(f"{path} has an object with no prompt, caption or text: its keys are {', '.join(keys[:8])}.")
    return _from_json(value[chosen[0]], path)
