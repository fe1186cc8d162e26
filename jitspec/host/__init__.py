"""What jitspec knows of CPython, torch's internals and the process. Nothing here knows of traces."""
