class Report:
    def __init__(self, caches, **k):
        self.caches = caches

    def __str__(self):
        return "\n".join(f"{n} {e}" for c in self.caches for e, n in c.history.counts.items())
