"""Draws the speed-ups that semi_structured.py measured.

python benchmarks/semi_structured_plot.py TIMES.json docs/sparse/semi-structured.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = json.loads(options.times.read_text())

    weights: dict[tuple[int, int], list[dict]] = {}
    for case in results["layers"]:
        weights.setdefault((case["features"], case["columns"]), []).append(case)
    figure = Figure(figsize=(2.6 * len(weights), 3.2), layout="constrained")
    panels = figure.subplots(1, len(weights), sharey=True)
    for panel, ((features, columns), cases) in zip(panels, weights.items()):
        rows = [str(case["rows"]) for case in cases]
        panel.axhline(1, color="black", linewidth=0.8)
        for name, label in (("ours", "impl"), ("stock", "stock 2:4")):
            panel.plot(rows, [case["dense"] / case[name] for case in cases], marker="o", label=label)
        panel.set(title=f"{features} x {columns}", xlabel="rows of input")
        panel.tick_params(labelsize=8)
        panel.grid(axis="y", alpha=0.3)
    panels[0].set(ylabel="speed-up over dense", ylim=(0, None))
    panels[-1].legend(loc="upper right")
    figure.suptitle(f"float16 linear in a CUDA graph: {results['machine']}")
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
