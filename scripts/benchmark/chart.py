"""Draws the results as an SVG: a row for each model, with a panel for each case."""

from pathlib import Path

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .contenders import CONTENDERS, LOCAL, MODELFS, MODELFS_SERVED
from .results import PATTERN, WARM, Results, Speeds
from .workers import BenchmarkError

PANELS = {"shaped": "Cold, shaped link", "uncapped": "Cold, no cap", WARM: "Warm"}
LABELS = {MODELFS_SERVED: "no passthrough", "rclone-tuned": "rclone, tuned"}
ORDER = (*CONTENDERS, LOCAL)
# There is no background, and these stand out from both white and black.
INK, PEER = "#787f87", "#9aa1a9"
COLORS = {MODELFS: "#2f81f7", MODELFS_SERVED: "#79b0f9"}
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "modelfs",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],  # of one width
    "font.size": 9,
    "text.color": INK,
    "ytick.color": INK,
    "ytick.major.size": 0,
    **{f"axes.spines.{side}": False for side in ("top", "right", "bottom", "left")},
}


def draw_chart(results: Results, file: Path) -> None:
    if not results.models:
        raise BenchmarkError(
            f"nothing to draw: run cold or warm with the {PATTERN} pattern, modelfs and a peer"
        )
    # A model with one panel would leave its row mostly empty.
    models = {title: cases for title, cases in results.models.items() if len(cases) > 1}
    models = models or results.models
    with style.context(["default", STYLE]):
        figure = Figure((9, 1.7 * len(models)), layout="constrained")
        rows = figure.subfigures(len(models), squeeze=False)[:, 0]
        for row, (title, cases) in zip(rows, models.items(), strict=True):
            row.suptitle(
                f"{title}, loaded by {PATTERN}, in GB/s", x=0.005, ha="left", weight="bold"
            )
            for axes, (case, heading) in zip(row.subplots(1, 3), PANELS.items(), strict=True):
                if case in cases:
                    _draw_panel(axes, heading, cases[case])
                else:
                    axes.set_axis_off()
        unstamped = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", transparent=True, metadata=unstamped)


def _draw_panel(axes: Axes, heading: str, speeds: Speeds) -> None:
    names = sorted(speeds, key=ORDER.index)
    bars = axes.barh(
        [LABELS.get(name, name) for name in names],
        [speeds[name] for name in names],
        height=0.7,
        color=[COLORS.get(name, PEER) for name in names],
    )
    axes.bar_label(bars, fmt=lambda speed: f"{speed:.{1 if speed >= 10 else 2}f}", padding=3)
    axes.set_title(heading, loc="left", size=9)
    axes.set(
        xticks=[], xlim=(0, 1.35 * max(speeds.values())), ylim=(max(5, len(names)) - 0.5, -0.5)
    )
