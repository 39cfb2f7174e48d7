"""Draw the race's speed-ups: `python -m benchmarks --json | python -m benchmarks.chart OUT.svg`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

COLOURS = ("#1f6feb", "#f0883e", "#3fb950", "#a371f7")
LONGEST_BAR = 2.5  # A longer one is cut short, so that it does not flatten the others.


def draw(race: dict[str, Any], path: Path) -> None:
    results = [result for result in race["results"] if result["speed_up"]]
    names = list(dict.fromkeys(result["name"] for result in results))
    counts = sorted({result["threads"] for result in results})
    figure = Figure(figsize=(7.5, 0.9 + 0.21 * len(results)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(counts)
    for number, (threads, colour) in enumerate(zip(counts, COLOURS, strict=False)):
        own = [result for result in results if result["threads"] == threads]
        places = [names.index(result["name"]) + (number + 0.5) * height - 0.4 for result in own]
        lengths = [min(result["speed_up"], LONGEST_BAR) for result in own]
        bars = axes.barh(
            places, lengths, height, color=colour, label=f"{threads} thread{'s' * (threads > 1)}"
        )
        axes.bar_label(bars, [f"{result['speed_up']:.2f}x" for result in own], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(yticks=range(len(names)), yticklabels=names, xlim=(0, LONGEST_BAR + 0.25))
    axes.set_xlabel("Speed over the faster of ONNX Runtime and OpenVINO")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "planish"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("output", type=Path, help="an .svg or .png file")
    draw(json.load(sys.stdin), parser.parse_args().output)
