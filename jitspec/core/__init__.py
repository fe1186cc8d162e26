"""The data that every stage shares: the cache key, guards, and graphs."""
