"""Small programs that break trace caches. `test_cases.py` compares each with eager.

A case is a function `case(jit)` marked `@must_hit` or `@any_path`, and returns what it observed.
"""
