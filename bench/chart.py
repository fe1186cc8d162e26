"""Draws the README's chart from the results of `python -m bench race --json FILE`."""

import argparse
import json
import math
from html import escape
from pathlib import Path

from bench.peers import CONTESTANTS, RANKED_PEERS
from bench.workloads import SUITES

PEERS = [name for name in RANKED_PEERS if name != "eager"]
OURS, THEIRS, INK = "#1f7a55", "#a9b0b8", "#24292f"
WIDTH, LEFT, RIGHT, TOP = 780, 150, 130, 78
BAR, ROW = 12, 32


def text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def bars(result):
    """The speed-up over eager, a label and a colour: for jitspec, and for the best peer."""
    times = result["microseconds"]
    best = min((name for name in PEERS if name in times), key=times.get, default=None)
    rows = [(times["eager"] / times["jitspec"], "", OURS)]
    return rows + ([(times["eager"] / times[best], CONTESTANTS[best].title, THEIRS)] if best else [])


def draw(results):
    most = max(speedup for result in results for speedup, _, _ in bars(result))
    scale = (WIDTH - LEFT - RIGHT) / max(most, 1)
    parts, y = [], TOP
    for suite, workloads in SUITES.items():
        members = [result for result in results if result["workload"] in workloads]
        if members:
            parts.append(text(16, y + 10, suite.capitalize(), 'font-weight="bold"'))
            y += 20
        for result in members:
            parts.append(text(LEFT - 10, y + 16, result["workload"], 'text-anchor="end"'))
            for row, (speedup, label, colour) in enumerate(bars(result)):
                top, length = y + row * (BAR + 1), speedup * scale
                parts.append(
                    f'<rect x="{LEFT}" y="{top}" width="{length:.1f}" height="{BAR}" fill="{colour}"/>'
                )
                label_x = LEFT + max(length, scale) + 5
                parts.append(text(label_x, top + 10, f"{speedup:.1f}x {label}".strip(), 'font-size="11"'))
            y += ROW
    eager, threads = math.floor(LEFT + scale), results[0]["threads"]
    setting = f"{results[0]['dtype']}, {threads} thread{'s' * (threads > 1)}"
    header = [
        f'<rect width="{WIDTH}" height="{y + 26}" rx="6" fill="white"/>',
        text(16, 28, f"Speed-up over eager PyTorch ({setting})", 'font-size="16" font-weight="bold"'),
        f'<rect x="16" y="44" width="12" height="12" fill="{OURS}"/>{text(34, 55, "jitspec")}',
        f'<rect x="100" y="44" width="12" height="12" fill="{THEIRS}"/>{text(118, 55, "the fastest peer")}',
    ]
    parts.append(f'<path d="M{eager} {TOP + 14}V{y}" stroke="{INK}" stroke-dasharray="3 3" opacity=".6"/>')
    parts.append(text(eager, y + 14, "eager", 'text-anchor="middle" font-size="11"'))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 26}"'
        f' font-family="system-ui, sans-serif" font-size="13" fill="{INK}">'
    )
    return "\n".join([opening, *header, *parts, "</svg>\n"])


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument(
        "results", type=Path, nargs="+", help="only the first dtype and thread count are drawn"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/speed.svg"))
    options = parser.parse_args(arguments)
    results = [result for path in options.results for result in json.loads(path.read_text())]
    results = [result for result in results if {"jitspec", "eager"} <= result["microseconds"].keys()]
    if not results:
        parser.error("no workload has a time for both jitspec and eager")
    first = results[0]
    same = [r for r in results if (r["dtype"], r["threads"]) == (first["dtype"], first["threads"])]
    options.output.write_text(draw(same), encoding="utf-8")
    print(f"Drew {len(same)} workloads in {options.output}")


if __name__ == "__main__":
    main()
