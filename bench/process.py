"""New processes, and a process's memory as Linux sees it, whichever allocator asked for it."""

import ctypes
import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch


def in_new_process(function, *args, **environment):
    """Call `function(*args)` in a new interpreter on one thread, and return its result."""
    spawn = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, environment),
        ProcessPoolExecutor(1, spawn, torch.set_num_threads, (1,)) as pool,
    ):
        return pool.submit(function, *args).result()


def status_mb(field):
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].removesuffix("kB")) / 1024


def held_mb():
    """Resident memory once everything freed is returned, without the pages of shared libraries."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return status_mb("VmRSS") - status_mb("RssFile")


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def peak_mb():
    """The highest resident memory since `reset_peak`, on the same scale as `held_mb`."""
    return status_mb("VmHWM") - status_mb("RssFile")
