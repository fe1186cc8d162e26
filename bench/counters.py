"""Makes sure that a measurement took the path through the cache that it claims to."""

from contextlib import contextmanager


class WrongPath(Exception):
    pass


def only_hits_since(before, target=None):
    """Whether there has been no miss and no fallback since `before = jitspec.stats(target)`."""
    import jitspec

    after = jitspec.stats(target)
    return (after.misses, after.fallbacks) == (before.misses, before.fallbacks)


@contextmanager
def expect(target, counter, calls=1):
    """Raise unless the block adds `calls` to one counter of `jitspec.stats`, such as "hits"."""
    import jitspec

    before = getattr(jitspec.stats(target), counter)
    yield
    after = jitspec.stats(target)
    if getattr(after, counter) - before != calls:
        raise WrongPath(f"expected {calls} more {counter} than {before}, but got {after}")
