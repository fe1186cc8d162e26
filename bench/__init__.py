"""Benchmarks of jitspec. `python -m bench --help` lists the commands."""
