"""Passes over statements, in the order that `native.PASSES` gives."""
