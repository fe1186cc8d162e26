"""Builds the graph from the operators that reach torch's dispatcher."""
