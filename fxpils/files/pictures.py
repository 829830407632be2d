"""Pictures of predictions and of curves."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, ScalarFormatter
from numpy.typing import ArrayLike

from fxpils.core.cells import Nodes
from fxpils.core.spaces import Layout
from fxpils.errors import InputError
from fxpils.files import subdivision
from fxpils.files.raster import Raster
from fxpils.paths import replacing

_DPI = 150
_PANEL = 3.2
"""The longer side of a panel, in inches."""
_INK = "#2b303a"
_TEXT: dict[str, Any] = {"color": _INK, "parse_math": False}
_COLOURS = ["#2a6fbb", "#e4572e", "#1b998b", "#8e5ea2", "#e0a100", "#5c6672"]


class _Row(NamedTuple):
    """One part, with its prediction, reference and their difference at the nodes."""

    label: str
    titles: list[str]
    nodes: Nodes
    values: list[np.ndarray]


def plot_comparison(
    path: str | Path,
    mesh: Nodes,
    layouts: dict[str, Layout],
    prediction: dict[str, np.ndarray],
    reference: dict[str, np.ndarray],
) -> Figure:
    """Save a picture of one sample: for each part, its prediction, reference and error.

    Vectors and tensors show their magnitude, and a 3D mesh its surface. A submesh is drawn over
    the whole mesh in grey. Complex fields show their real part, and the modulus of their error.
    The values have the shape ``(dofs,)``.
    """
    rows = [row for name in layouts for row in _rows(name, layouts[name], prediction, reference)]
    if not rows:
        raise InputError(
            "There is nothing to draw. Give at least one field that lives on the mesh."
        )
    if any(len(row.nodes.cells) != len((row.nodes.submesh or mesh).cells) for row in rows):
        raise InputError("A field lives on another mesh. Draw it in a picture of its own.")
    draw = _draw_lines if mesh.cell_type == "interval" else _draw_maps
    return _save(draw(mesh, rows), path)


def plot_curves(
    path: str | Path,
    curves: dict[str, tuple[ArrayLike, ArrayLike]],
    xlabel: str,
    ylabel: str,
    logx: bool = False,
    logy: bool = True,
) -> Figure:
    """Save a plot of named ``(x, y)`` curves. An axis with no positive value stays linear."""
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    for i, (name, curve) in enumerate(curves.items()):
        x, y = (np.asarray(values, float) for values in curve)
        if x.ndim != 1 or x.shape != y.shape:
            raise InputError(f"'{name}' has the shapes {x.shape} and {y.shape}. Give one y per x.")
        turn, colour = divmod(i, len(_COLOURS))
        style = ("o" if len(x) <= 30 else "") + ("-", "--", ":")[turn % 3]
        axes.plot(x, y, style, color=_COLOURS[colour], linewidth=1.6, markersize=4)
    if logx and axes.dataLim.x1 > 0:
        axes.set_xscale("log", nonpositive="mask")
    if logy and axes.dataLim.y1 > 0:
        axes.set_yscale("log", nonpositive="mask")
    axes.set_xlabel(xlabel, **_TEXT)
    axes.set_ylabel(ylabel, **_TEXT)
    if curves:
        legend = axes.legend(axes.lines, ["curve"] * len(curves), frameon=False, loc="best")
        for text, name in zip(legend.get_texts(), curves, strict=True):
            text.set(text=name, **_TEXT)  # A legend would drop names that start with "_".
    _tidy(axes)
    return _save(figure, path)


def _rows(name: str, layout: Layout, *samples: dict[str, np.ndarray]) -> list[_Row]:
    if any(np.shape(sample.get(name, ())) != (layout.size,) for sample in samples):
        raise InputError(f"'{name}' needs a prediction and a reference of shape ({layout.size},).")
    rows = []
    for label, part in subdivision.named_parts(name, layout):
        nodes = subdivision.polynomial_nodes(part)
        if nodes is None or subdivision.is_uniform(part):
            continue
        fields = [np.asarray(sample[name], float) for sample in samples]
        fields = [np.where(np.isfinite(field), field, np.nan) for field in fields]
        fields.append(fields[0] - fields[1])
        norm, error = (
            np.sqrt(abs(np.vdot(f[part.dofs], part.mass @ f[part.dofs]))) for f in fields[1:]
        )
        share = f" ({100 * error / norm:.3g} % in L²)" if norm > 0 else ""
        titles = ["Prediction", "Reference", "Error" + share]
        values = [subdivision.nodal_values(part, f).reshape(len(nodes.points), -1) for f in fields]
        if part.is_complex:
            label, values = f"Re {label}", [values[0].real, values[1].real, values[2]]
        rows.append(_Row(label if values[0].shape[1] == 1 else f"|{label}|", titles, nodes, values))
    return rows


def _scalar(values: np.ndarray) -> np.ndarray:
    is_signed = values.shape[-1] == 1 and np.isrealobj(values)
    return values[..., 0] if is_signed else np.linalg.norm(values, axis=-1)


def _draw_lines(mesh: Nodes, rows: list[_Row]) -> Figure:
    figure = Figure((3 * _PANEL + 1, 2.6 * len(rows)), layout="constrained")
    points = np.linspace(0, 1, max(2, 2000 // len(mesh.cells)))[:, None]

    def line(nodes: Nodes, values: np.ndarray) -> np.ndarray:
        """Each cell is a stroke of its own, so that jumps and gaps show."""
        if not nodes.tdim:
            return _scalar(values[nodes.cells[:, 0]])
        strokes = _scalar(subdivision.evaluate(nodes, values, points))
        return np.pad(strokes, [(0, 0), (0, 1)], constant_values=np.nan).ravel()

    axis = np.ptp(mesh.points, axis=0).argmax()
    for row, panels in zip(rows, figure.subplots(len(rows), 3, squeeze=False), strict=True):
        home = row.nodes.submesh or mesh
        x, style = line(home, home.points[:, [axis]]), "-" if home.tdim else "o"
        panels[1].sharey(panels[0])
        panels[0].set_ylabel(row.label, size=13, **_TEXT)
        for axes, title, values, colour in zip(
            panels, row.titles, row.values, (0, 0, 1), strict=True
        ):
            y = line(row.nodes, values)
            axes.plot(x, y, style, color=_COLOURS[colour], solid_capstyle="round")
            axes.set_title(title, size=11, **_TEXT)
            _tidy(axes)
    return figure


def _draw_maps(mesh: Nodes, rows: list[_Row]) -> Figure:
    homes = subdivision.meshes_of(mesh, (row.nodes for row in rows))
    frame, size = mesh if {*homes} - {mesh} else None, round(1.5 * _PANEL * _DPI)
    rasters = {home: Raster(home, size, frame) for home in {mesh, *homes}}
    whole = rasters[mesh]
    height, width = _PANEL * np.array(whole.shape) / max(whole.shape)
    # In inches: the margin for the label, and the room for a panel and for a row.
    margin, across, down = 0.55, max(width, 2.0) + 0.25, height + 0.95
    figure = Figure((margin + 3 * across, len(rows) * down + 0.15))

    def place(*box: float) -> Axes:
        return figure.add_axes(tuple(np.divide(box, np.tile(figure.get_size_inches(), 2))))

    bottoms = 0.72 + down * np.arange(len(rows))[::-1]
    for row, home, bottom in zip(rows, homes, bottoms, strict=True):
        raster, has_contours = rasters[home], row.nodes.degree > 0 and home.tdim > 1
        images = [_scalar(raster.image(row.nodes, values)) for values in row.values]
        images[2] = abs(images[2])
        shared, error = _colours(np.stack(images[:2])), _colours(images[2], "magma")
        lefts = margin + across * np.arange(3) + (across - 0.25 - width) / 2
        for left, title, image, colours in zip(
            lefts, row.titles, images, (shared, shared, error), strict=True
        ):
            axes = place(left, bottom, width, height)
            if home is not mesh:
                grey = (1 + whole.light) / 2.2
                axes.imshow(grey, "gray", vmin=0, vmax=1, origin="lower", aspect="auto")
            _draw_map(axes, image, raster.light, colours, has_contours and colours is shared)
            axes.set_title(title, size=11, **_TEXT)
        bar = across - 0.65
        _draw_bar(place(margin + 0.2, bottom - 0.2, across + bar, 0.09), shared, 7)
        _draw_bar(place(margin + 0.2 + 2 * across, bottom - 0.2, bar, 0.09), error, 4)
        x, y = np.array([margin / 2, bottom + height / 2]) / figure.get_size_inches()
        turn = 90 if len(row.label) > 3 else 0
        figure.text(x, y, row.label, size=14, rotation=turn, ha="center", va="center", **_TEXT)
    if not np.isclose(whole.stretch, 1):
        side, factor = ("Height", "Width")[whole.stretch < 1], whole.stretch
        note = f"{side} stretched {max(factor, 1 / factor):.3g} times"
        figure.text(0.008, 0.04 / figure.get_figheight(), note, size=8, va="bottom", **_TEXT)
    return figure


def _colours(values: np.ndarray, colour_map: str = "viridis") -> ScalarMappable:
    """A scale over the values, centred on zero if they go well to both sides of it."""
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0, 1)
    largest = max(-low, high)
    if min(-low, high) > 0.2 * largest:
        low, high, colour_map = -largest, largest, "RdBu_r"
    if high - low <= 1e-12 * largest:  # Round-off is no pattern.
        high = low + (0.1 * largest or 1)
    return ScalarMappable(Normalize(low, high), colour_map)


def _draw_map(
    axes: Axes, image: np.ndarray, light: np.ndarray, colours: ScalarMappable, contours: bool
) -> None:
    pixels = colours.to_rgba(image)
    pixels[..., :3] *= np.nan_to_num(light)[..., None]
    axes.imshow((255 * pixels).astype(np.uint8), origin="lower", aspect="auto")
    if contours and np.isfinite(image).any():
        levels = np.linspace(*colours.get_clim(), 14)[1:-1]
        axes.contour(image, levels, colors="white", linewidths=0.45, alpha=0.45, linestyles="solid")
    axes.set_axis_off()


def _draw_bar(axes: Axes, colours: ScalarMappable, ticks: int) -> None:
    numbers = ScalarFormatter(useOffset=False)
    numbers.set_powerlimits((-3, 4))
    bar = axes.figure.colorbar(
        colours, axes, orientation="horizontal", ticks=MaxNLocator(ticks), format=numbers
    )
    bar.outline.set_visible(False)
    axes.tick_params(labelsize=8.5, length=2, colors=_INK)
    axes.xaxis.get_offset_text().set_fontsize(8.5)


def _tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e3e6ea", linewidth=0.7)
    axes.tick_params(which="both", labelsize=9, colors=_INK)


def _save(figure: Figure, path: str | Path) -> Figure:
    with replacing(Path(path)) as temporary:
        figure.savefig(temporary, dpi=_DPI, facecolor="white")
    return figure
