import re
import runpy
from pathlib import Path

import msgspec

from diffpace.plan import KEYS
from diffpace.results import schema
from diffpace.results.search import Search

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_table_of_families_is_current():
    table = runpy.run_path(str(ROOT / "scripts" / "families_table.py"))["table"]()
    assert table in page("families.md"), "Run scripts/families_table.py"


def test_every_plan_key_and_result_field_is_documented():
    assert [key for key in KEYS if f"`{key}`" not in page("plans.md") + page("approximate.md")] == []
    assert [
        name
        for name in (*schema.Case.__struct_fields__, *Search.__struct_fields__)
        if f"`{name}`" not in page("results.md")
    ] == []


def test_links_lead_somewhere():
    for file in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", re.sub(r"(?s)```.*?```", "", file.read_text())):
            assert (file.parent / target).exists(), f"{file.name}: {target}"


def test_a_stored_result_of_format_1_opens_whole():
    stored = (ROOT / "tests" / "data" / "result-format-1.json").read_bytes()
    opened = msgspec.json.decode(msgspec.json.encode(msgspec.json.decode(stored, type=schema.Result)))

    def holds(ours, theirs):
        if isinstance(theirs, dict):
            return all(key in ours and holds(ours[key], value) for key, value in theirs.items())
        if isinstance(theirs, list):
            return len(ours) == len(theirs) and all(map(holds, ours, theirs))
        return ours == theirs

    assert holds(opened, msgspec.json.decode(stored))
