"""The rules for Python code: what each instruction, attribute access and builtin reads or writes."""
