"""Takes a trace to native code."""

from .backends.native import compile_trace

__all__ = ["compile_trace"]
