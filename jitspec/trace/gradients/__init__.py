"""Autograd inside a recorded call."""
