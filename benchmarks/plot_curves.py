"""Plot the curves in the JSON outputs of gestures.py and `mpg evaluate`, and compare them.

    python benchmarks/plot_curves.py IMAGE LABEL=FILE... [--levels 60 70]

For each level, it prints the number of gestures after which each curve first reaches it.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

COLOURS = ("#D55E00", "#E69F00", "#999999", "#0072B2", "#009E73")


def main() -> None:
    """Save the image, and print one line for each curve."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("curves", nargs="+", metavar="LABEL=FILE")
    parser.add_argument("--levels", nargs="*", type=float, default=[])
    arguments = parser.parse_args()
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.set_prop_cycle(color=COLOURS)
    for label, path in (argument.split("=", 1) for argument in arguments.curves):
        curve = json.loads(Path(path).read_text("utf-8"))["curve"]
        axes.plot(*zip(*curve), label=label, linewidth=1.4)
        first_counts = {
            level: next((count for count, miou in curve if miou >= level), None)
            for level in arguments.levels
        }
        print(f"{label}: {first_counts}; at most {max(miou for _, miou in curve):.1f} mIoU")
    axes.set(xlabel="Gestures", ylabel="mIoU (%)", xscale="log", xlim=20, ylim=20)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.grid(alpha=0.3, which="both", linewidth=0.5)
    axes.legend(loc="lower right", fontsize="small")
    figure.savefig(arguments.image)


if __name__ == "__main__":
    main()
