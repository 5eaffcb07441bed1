"""Turns the results of `race.py --json FILE` into the table and the chart of docs/performance.md.

python benchmarks/report.py FILE docs/speed.svg
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot, ticker


def milliseconds(result: dict) -> str:
    return f"{result['ms']:.3g}" if result.get("correct") else "fails"


def table(rows: list[dict]) -> str:
    engines = list(rows[0]["engines"])
    lines = [["Case", *engines, "Speed-up"], ["---", *["--:"] * (len(engines) + 1)]]
    lines += [
        [row["case"], *map(milliseconds, row["engines"].values()), f"{row['speedup']:.2f}"]
        for row in rows
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def draw(rows: list[dict], path: Path) -> None:
    rows = sorted(rows, key=lambda row: row["speedup"])
    speedups = [row["speedup"] for row in rows]
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7.5, 1 + 0.24 * len(rows)), layout="constrained")
    bars = axes.barh([row["case"] for row in rows], [x - 1 for x in speedups], left=1)
    axes.bar_label(bars, [f"{x:.2f}" for x in speedups], padding=3)
    axes.set(xscale="log", xlim=(min(1, *speedups), 1.3 * max(speedups)), xticks=[1, 2, 4, 8])
    axes.xaxis.set_major_formatter(ticker.ScalarFormatter())
    axes.minorticks_off()
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    mean = statistics.geometric_mean(speedups)
    axes.set_xlabel(f"Speed-up over the faster peer (geometric mean {mean:.2f})")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    print(table(results))
    draw(results, Path(sys.argv[2]))
