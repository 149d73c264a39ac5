"""The picture of the two ratios, drawn from the shapes that drod solves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import drod
from drod.results.document import Chart

STREAM, BRANCH, ABSENT = "#1f6fb2", "#d9731a", "#e6e6e6"
FULL = 64


def draw_block(axes: Axes, title: str, stream: int, hidden: int) -> None:
    for row, (name, width, colour) in enumerate(
        [("out", stream, STREAM), ("hidden", hidden, BRANCH), ("in", stream, STREAM)]
    ):
        axes.add_patch(Rectangle((0, 2 * row), FULL, 0.9, color=ABSENT))
        axes.add_patch(Rectangle((0, 2 * row), width, 0.9, color=colour))
        axes.text(2, 2 * row + 0.43, str(width), color="white", va="center", weight="bold")
        if width == FULL:
            axes.text(FULL - 2, 2 * row + 0.43, name, color="white", va="center", ha="right")
    arrow = {"arrowstyle": "->", "color": "#444"}
    for top in (2, 4):
        axes.annotate("", (10, top - 1.1), (10, top), arrowprops=arrow)
    axes.annotate("", (0, 0.45), (0, 4.45), arrowprops=arrow | {"connectionstyle": "arc3,rad=0.25"})
    axes.set(xlim=(-22, FULL + 1), ylim=(-0.6, 5.3))
    axes.set_title(title, x=0.62)
    axes.axis("off")


def draw(figure: Figure) -> None:
    tiers = {
        theta: drod.plan("paper", overrides={"method.theta": theta})[1] for theta in (0, 0.25, 0.5, 0.75, 1)
    }
    *blocks, curve = figure.subplots(1, 4, width_ratios=[1, 1, 1, 1.5])
    draw_block(blocks[0], "Full block\nρ = 1", FULL, FULL)
    for axes, title, theta in ((blocks[1], "Width slicing", 0), (blocks[2], "DROD", 0.5)):
        draw_block(axes, f"{title}\nρ = 0.25, θ = {theta}", tiers[theta].stream[0], tiers[theta].hidden[0])

    shortcut = np.linspace(0.5, 1)
    curve.plot(shortcut, 0.25 / shortcut**2, color="#888")
    for theta, tier in tiers.items():
        point = tier.shortcut_ratio, tier.branch_ratio
        curve.plot(*point, "o", color=BRANCH if theta == 0.5 else STREAM)
        curve.annotate(f"θ = {theta}", point, (5, 5), textcoords="offset points")
    curve.set(xlabel="shortcut ratio s", ylabel="branch ratio b", xlim=(0.45, 1.13), ylim=(0, 1.15))
    curve.set_title("Equal cost: b·s² = 0.25")
    curve.set(xticks=[0.5, 0.75, 1], yticks=[0, 0.5, 1])


CHART = Chart("geometry", "Two ratios", "", (8.5, 2.5), draw)
