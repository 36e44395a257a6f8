"""One rank of one job."""

import diffpace.runner.quiet  # noqa: F401

# isort: split
import gc
import multiprocessing
import os
import threading
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from tqdm import tqdm

from diffpace.engine import collectives
from diffpace.errors import InputError, PlanError, PlanWarning
from diffpace.runner import machine, processor, stalls
from diffpace.runner.channel import Channel, Failure
from diffpace.runner.measuring import measure_job
from diffpace.runner.probes import calibrate_job
from diffpace.runner.rank import Rank
from diffpace.runner.recording import record_job
from diffpace.runner.request import Job
from diffpace.runner.sources import quieten_libraries

_TASKS = {"measure": measure_job, "record": record_job, "calibrate": calibrate_job}


def work(address: tuple[str, int], launch: str, logs: Path) -> None:
    collectives.Witness.note = stalls.leave_tracks(logs, int(os.environ["RANK"]))
    gc.freeze()  # or the collector would pause a timed run to look through the libraries' objects
    threading.Thread(target=_end_with_parent, daemon=True).start()
    channel = Channel(dist.TCPStore(*address), launch)
    try:
        job = msgspec.json.decode(channel.store.get("job"), type=Job)
        rank = _join(job, channel)
        for index, report in enumerate(_TASKS[job.task](job, rank)):
            if rank.index == 0:
                channel.put(f"report/{index}", report)
            # The command now compares and saves the pictures, which must not run beside the next timing.
            channel.store.wait([f"taken/{index}"], timedelta(hours=1))
        rank.meet()
        dist.destroy_process_group()
    except Exception as error:
        channel.report_failure(_failure_of(error))
        # The command ends the workers. Leaving now would make the other ranks fail too, and hide the cause.
        threading.Event().wait()


def _join(job: Job, channel: Channel) -> Rank:
    device = torch.device("cpu")
    if machine.gpus():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # it rounds to 10 bits, and so differently under each plan
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    threads = job.request.threads or max(machine.cores() // ranks, 1)
    if device.type == "cpu":
        processor.settle_in(int(os.environ["LOCAL_RANK"]), ranks, threads)
    else:
        torch.set_num_threads(threads)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "cpu:gloo",
        store=dist.PrefixStore("group", channel.store),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    rank = Rank(dist.get_rank(), device, channel)
    _collect_plan_warnings(rank.warnings)
    quieten_libraries()
    tqdm.set_lock(threading.RLock())  # its own is a named semaphore, which a worker that is ended would leak
    return rank


def _collect_plan_warnings(collected: list[str]) -> None:
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: object) -> None:
        if category is not PlanWarning:
            show_others(message, category, *where)  # type: ignore[arg-type]
        elif str(message) not in collected:
            collected.append(str(message))

    warnings.simplefilter("always", PlanWarning)
    warnings.showwarning = show  # type: ignore[assignment]


def _failure_of(error: Exception) -> Failure:
    if isinstance(error, InputError):
        return Failure("refused" if isinstance(error, PlanError) else "input", str(error))
    summary = f"Rank {os.environ['RANK']}: {type(error).__name__}: {' '.join(str(error).split())[:500]}"
    return Failure("failed", summary, traceback.format_exc())


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
