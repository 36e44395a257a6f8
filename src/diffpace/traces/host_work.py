"""The work and the calls of a rank that ran on a CPU, where the operators themselves are the work."""

import numpy as np

from diffpace.traces.gloo import Piece, gloo_calls, pool_threads
from diffpace.traces.intervals import innermost, union
from diffpace.traces.table import WORK, Call, Kind, Rows, Trace

# Compiled code and its caller show no operators of their own.
_COMPILED = "## Call CompiledFxGraph"
_BLOCKING = r"c10d::|_c10d_functional::wait_tensor"


def host_work(trace: Trace) -> tuple[Rows, list[Call]]:
    events = trace.events
    working = (events["kind"] <= Kind.NODE) | trace.named(_COMPILED)[events["name"]]
    ops = events[working & ~np.isin(events["thread"], list(pool_threads(trace)))]
    calls, pieces = gloo_calls(trace, ops)
    blocking = ops[trace.named(_BLOCKING)[ops["name"]]]
    blocked = [
        Piece(-1, thread, start, end, True) for thread, start, end in blocking[["thread", "start", "end"]].tolist()
    ]
    blocked += [piece for piece in pieces if piece.blocks]

    comm = np.array(
        [(Kind.COMM, False, -1, p.thread, p.call, p.start, p.end, calls[p.call].launch) for p in pieces], WORK
    )
    compute = [
        _own_time(ops[ops["thread"] == thread], [piece for piece in blocked if piece.thread == thread])
        for thread in sorted(set(ops["thread"].tolist()))
    ]
    work = np.concatenate([comm, *compute])
    return work[np.argsort(work["start"], kind="stable")], calls


def _own_time(ops: Rows, blocked: list[Piece]) -> Rows:
    """Cuts one thread's time at every start and end, and gives each stretch to the innermost operator over it."""
    waiting = union([piece.start for piece in blocked], [piece.end for piece in blocked])
    edges = np.sort(np.concatenate([ops["start"], ops["end"], waiting.start, waiting.end]))
    start, end = edges[:-1], edges[1:]
    owner = innermost(ops["start"], ops["end"], start)
    keep = (owner >= 0) & (end > start) & (waiting.within(start, end) == 0)
    owner = owner[keep]
    work = np.zeros(len(owner), WORK)
    work["kind"], work["call"], work["thread"] = Kind.COMPUTE, -1, ops["thread"][0]
    work["name"], work["start"], work["end"], work["launch"] = ops["name"][owner], start[keep], end[keep], start[keep]
    work["first"][np.unique(owner, return_index=True)[1]] = True
    return work
