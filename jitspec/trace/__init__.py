"""Records a call: the operators that it runs, and the Python state that it reads and writes.

`watcher` follows the bytecode and reports to `calls`, `attributes` and `containers`, which turn each
step into reads and writes of `state`. `operators` builds the graph, and `epilogue` what follows it.
"""

from .recording import Recording, current, detours, interrupt, why_not
from .refusal import Refusal, refusal_for
from .watcher import LIBRARIES

__all__ = ["LIBRARIES", "Recording", "Refusal", "current", "detours", "interrupt", "refusal_for", "why_not"]
