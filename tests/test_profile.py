import gzip
import json

import pytest

import diffpace
from diffpace.marks import parse_mark
from tests import models


def marks_in(path):
    with gzip.open(path) as file:
        events = sorted((e for e in json.load(file)["traceEvents"] if e.get("ph") == "X"), key=lambda e: e["ts"])
    return [mark for event in events if (mark := parse_mark(event["name"]))], events


def values(marks, kind, field):
    return [mark.fields[field] for mark in marks if mark.kind == kind]


def profiled(folder, plan, **options):
    pipe, call = models.pipeline("flux")
    diffpace.apply(pipe, plan)
    with diffpace.profile(folder, **options) as path:
        models.generate(pipe, call, num_inference_steps=3)
    return path


def test_each_rank_writes_a_marked_trace(on_ranks, tmp_path):
    paths = on_ranks(2, profiled, tmp_path, "ulysses=2")
    assert sorted(tmp_path.iterdir()) == paths == [tmp_path / f"rank{rank}.trace.json.gz" for rank in range(2)]
    for path in paths:
        marks, _ = marks_in(path)
        assert values(marks, "stage", "name") == ["encode", "denoise", "decode"]
        assert values(marks, "step", "index") == ["0", "1", "2"]
        blocks = [f"{kind}transformer_blocks.{index}" for kind in ("", "single_") for index in range(2)]
        assert values(marks, "block", "name") == blocks * 3
        ours = [mark for mark in marks if mark.fields.get("axis") == "ulysses"]
        sequence = [str(number) for number in range(3 * (2 * 8 + 2 * 4 + 1))]
        assert values(ours, "collective", "seq") == sorted(values(ours, "wait", "seq"), key=int) == sequence
        assert min(map(int, values(ours, "collective", "bytes"))) > 0


@pytest.mark.parametrize(("steps", "recorded"), [(range(1, 2), ["1"]), (range(1, 9), ["1", "2"])])
def test_a_window_of_steps(tmp_path, steps, recorded):
    marks, _ = marks_in(profiled(tmp_path, "single", steps=steps))
    assert (values(marks, "stage", "name"), values(marks, "step", "index")) == (["denoise"], recorded)


def test_stacks_shapes_and_memory(tmp_path):
    path = profiled(tmp_path, "single", steps=range(1), stacks=True, shapes=True, memory=True)
    events = marks_in(path)[1]
    assert any(event["cat"] == "python_function" for event in events)
    assert any("Input Dims" in event.get("args", {}) for event in events)
    assert b'"[memory]"' in gzip.decompress(path.read_bytes())


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="reached step 5"):
        profiled(tmp_path, "single", steps=range(5, 6))
    (tmp_path / "rank0.trace.json.gz").write_text("precious")
    with pytest.raises(ValueError, match="exists"):
        profiled(tmp_path, "single")
    assert (tmp_path / "rank0.trace.json.gz").read_text() == "precious"
