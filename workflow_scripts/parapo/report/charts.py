"""The HTML report's SVG charts. Each draws bin counts or a bounded number of points, so its size is constant."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from parapo.artifacts.rows.training import TrainingLogRow
from parapo.report.figures import STYLE, CellIndex, LegendEntries, draw_tradeoff

_CURVE_COLUMNS = ("loss", "chosen_reward", "rejected_reward", "kl")
_MAX_CURVE_POINTS = 400
_MAX_LEGEND_CHARACTERS = 40


def _render_svg(draw: Callable[[Axes], LegendEntries], **axis_labels: str) -> bytes:
    """Return the SVG of a chart that `draw` fills, with the legend entries that it returns and `axis_labels`."""
    # The browser renders the text, so glyphs that matplotlib's fonts lack are not a problem.
    with matplotlib.rc_context(STYLE | {"svg.fonttype": "none", "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((4.6, 3), layout="constrained")
        axes = figure.subplots()
        legend = draw(axes)
        axes.set(**axis_labels)
        if legend:
            names = [name[-_MAX_LEGEND_CHARACTERS:] for name in legend]
            axes.legend(legend.values(), names, frameon=False, fontsize=8)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
        return buffer.getvalue()


def render_histograms(counts: Mapping[str, Sequence[int]], x_label: str, y_label: str) -> bytes:
    """Return overlaid histograms. `counts` maps each legend label to the counts of equal bins from 0 to 1."""

    def draw(axes: Axes) -> LegendEntries:
        """Draw a histogram for each entry of `counts` on a symlog axis, and return the legend entries."""
        axes.set_yscale("symlog")
        axes.yaxis.set_major_formatter("{x:,.0f}")
        return {
            label: axes.stairs(bins, np.linspace(0, 1, len(bins) + 1), fill=len(counts) == 1, linewidth=2)
            for label, bins in counts.items()
        }

    return _render_svg(draw, xlabel=x_label, ylabel=y_label)


def render_training_curves(log_rows: list[TrainingLogRow]) -> bytes:
    """Return a curve for each metric that the objective logged. Long logs are averaged over consecutive steps."""

    def draw(axes: Axes) -> LegendEntries:
        """Plot each logged column by step, averaged into at most `_MAX_CURVE_POINTS`, and return the legend entries."""
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        legend: LegendEntries = {}
        for column in _CURVE_COLUMNS:
            points = [(row["step"], value) for row in log_rows if (value := row.get(column)) is not None]
            if points:
                groups = np.array_split(np.array(points), min(len(points), _MAX_CURVE_POINTS))
                steps, values = np.array([group.mean(axis=0) for group in groups]).T
                (legend[column.replace("_", " ")],) = axes.plot(steps, values)
        return legend

    return _render_svg(draw, xlabel="optimizer step")


def render_tradeoff(cells: CellIndex, x_metric: str, y_metric: str, labels: Sequence[str]) -> bytes:
    """Return a scatter plot of two metrics, with one point for each row in `labels`."""
    return _render_svg(lambda axes: draw_tradeoff(axes, cells, x_metric, y_metric, {label: label for label in labels}))
