"""Makes sure that a measurement took the path through the cache that it claims to."""

from contextlib import contextmanager


class WrongPath(Exception):
    pass


@contextmanager
def expect(target, counter, calls=1):
    """Raise unless the block adds `calls` to one counter of `jitspec.stats`, such as "hits"."""
    import jitspec

    before = getattr(jitspec.stats(target), counter)
    yield
    after = jitspec.stats(target)
    if getattr(after, counter) - before != calls:
        raise WrongPath(f"expected {calls} more {counter} than {before}, but got {after}")
