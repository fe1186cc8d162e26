"""From guards and statements to a table of instructions for the machine."""
