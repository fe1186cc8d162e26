"""Back ends turn a `Trace` into a function `run(args, kwargs)`.

It returns the call's result, or `MISS` if a guard fails. It raises `Diverged` if it stopped half way.
"""
