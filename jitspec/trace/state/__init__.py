"""The Python state that a call reads and writes.

An object is *outside* if it existed before the call, and *local* otherwise. Every outside object is
registered, with the path that led to it, before the running code can get hold of it. Reads of
outside objects become guards, and writes are noted for the epilogue.

| Module | Its job |
| --- | --- |
| `reads` | `State`: registers outside objects, and guards what is read from them |
| `writes` | Notes what is written to them |
| `class_writes` | The same for class attributes, which the call has to restore |
| `tensor_keys` | The same for dicts whose keys are tensors |
| `identities` | Guards which objects are the same, where the call could tell |
| `races` | Notices that another thread changed what the call read |
| `questions` | Notes where the user's code asks for a mode, `requires_grad` or strides |
| `guard_log`, `outside`, `c_types` | The guards so far; the record of one object; what C types hide |
"""

from .outside import Outside
from .reads import State

__all__ = ["Outside", "State"]
