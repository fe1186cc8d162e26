"""Machine code is freed where no signal handler can leave llvmlite's lock held."""

import gc
import threading
import weakref

import torch
from checks import assert_native
from llvmlite.binding import ffi

import jitspec
from jitspec.backends.native.codegen import library


def compile_and_drop(size):
    fast = jitspec.jit(lambda x: x.sinh().cumsum(0) * x.atan(), warmup=0)
    fast(torch.ones(size))
    fast(torch.ones(size))
    assert_native(fast)
    jitspec.clear(fast)


def test_the_callers_thread_never_takes_llvms_lock():
    gc.collect()  # what other tests left
    threads = set()
    callbacks = (lambda: threads.add(threading.get_ident())), (lambda: None)
    ffi.register_lock_callback(*callbacks)
    try:
        compile_and_drop(173)
        gc.collect()
        engine = weakref.ref(library._unused[-1][0])
        compile_and_drop(179)
        gc.collect()
    finally:
        ffi.unregister_lock_callback(*callbacks)
    assert engine() is None
    assert threads and threading.get_ident() not in threads
