"""The one lock. It is held while any cache's entries change or compile, never while the user's code runs."""

import _thread
import os
from typing import Any

__unwatched__ = True  # a recorded call may take it


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that an exception from a signal handler never leaves held.

    Python 3.14 runs handlers after an `__enter__` that is written in C, before `with` protects its block.
    It runs none when one that is written in Python returns.
    """

    def __enter__(self, *_: Any) -> Any:
        try:
            self.acquire()
        except BaseException:
            try:  # noqa: SIM105 (`suppress` would be one more place for a handler to run)
                self.release()
            except RuntimeError:  # it was still waiting for another thread
                pass
            raise


lock = Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
