"""Markdown on stdout, progress on stderr."""

import sys


def progress(message):
    print(message, file=sys.stderr, flush=True)


def cell(value):
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"
    return str(value)


def print_table(title, header, rows, notes=()):
    lines = [[cell(value) for value in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    print(f"## {title}\n")
    for first, *rest in lines:
        print("|", " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), "|")
    if notes:
        print("", *(f"- {note}" for note in notes), sep="\n")
    print(flush=True)


def print_records(title, columns, records, notes=()):
    """A table with one row per dict. `columns` maps each key to its heading."""
    print_table(title, columns.values(), [[record.get(key) for key in columns] for record in records], notes)
