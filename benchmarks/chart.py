"""Draws the speed-ups of the rows that `run.py --json` wrote.

    python benchmarks/chart.py OUT.svg ROWS.json [MORE.json ...]

Of a compiler that is in several files, the first counts.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

SERIES = {
    "emberjit:jit": ("emberjit", "o", "#d9480f"),
    "inductor": ("torch.compile", "s", "#1c6fb8"),
    "frozen": ("torch.compile, frozen", "x", "#495057"),
}
TICKS = 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64


def main(target, *sources):
    found = {}
    for source in sources:
        for row in json.loads(Path(source).read_text("utf-8")):
            if "speed_up" in row:
                found.setdefault(row["compiler"], {}).setdefault(row["workload"], row["speed_up"])
    names = list(dict.fromkeys(name for rows in found.values() for name in rows))
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 0.27 * len(names) + 1), layout="constrained")
    for compiler, rows in found.items():
        label, marker, colour = SERIES.get(compiler, (compiler, "^", "#2b8a3e"))
        places = list(map(names.index, rows))
        axes.scatter(rows.values(), places, marker=marker, color=colour, label=label, zorder=2)
    axes.axvline(1, color="black", linewidth=0.8, zorder=1)
    axes.set(xscale="log", xlabel="times as fast as eager", ylim=(len(names) - 0.4, -0.6))
    axes.set_xticks(TICKS, map(str, TICKS))
    axes.set_yticks(range(len(names)), names)
    axes.minorticks_off()
    axes.grid(color="#e9ecef")
    axes.set_axisbelow(True)
    axes.legend(loc="upper right")
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
