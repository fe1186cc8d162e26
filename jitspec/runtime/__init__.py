"""What an entry calls while it runs, on any back end: writing Python state back, and undoing a hit."""
