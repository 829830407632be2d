"""Pictures of predictions and of curves."""

import textwrap
from collections.abc import Iterator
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
from fxpils.files.placement import Placement
from fxpils.files.raster import Raster
from fxpils.paths import replacing

_DPI = 150
_PANEL = 3.2
"""The longer side of a panel, in inches."""
_MOST_NUMBERS = 6
"""Of one quantity, in a caption."""
_INK = "#2b303a"
_TEXT: dict[str, Any] = {"color": _INK, "parse_math": False}
_COLOURS = ["#2a6fbb", "#e4572e", "#1b998b", "#8e5ea2", "#e0a100", "#5c6672"]


class _Row(NamedTuple):
    """One part, with its values at the nodes, and any reference and their difference."""

    label: str
    titles: list[str]
    nodes: Nodes
    values: list[np.ndarray]


def plot_comparison(
    path: str | Path,
    mesh: Nodes,
    layouts: dict[str, Layout],
    prediction: dict[str, np.ndarray],
    reference: dict[str, np.ndarray] | None,
    displacement: np.ndarray | None = None,
) -> Figure:
    """Save a picture of one sample: for each part, its prediction, reference and error.

    Vectors and tensors show their magnitude, and a 3D mesh its surface. A submesh is drawn over
    the whole mesh in grey. Complex fields show their real part, and the modulus of their error.
    Plain numbers make the caption. The values have the shape ``(dofs,)``, and ``displacement`` is
    that of the mesh's nodes. Without a reference, each part is one panel.
    """
    place, samples = (
        Placement(mesh, displacement),
        [prediction, reference][: 1 + (reference is not None)],
    )
    rows = [row for name in layouts for row in _rows(name, layouts[name], place, samples)]
    if not rows:
        raise InputError(
            "There is nothing to draw. Give at least one field that lives on the mesh."
        )
    if any(len(row.nodes.cells) != len((row.nodes.submesh or mesh).cells) for row in rows):
        raise InputError("A field lives on another mesh. Draw it in a picture of its own.")
    draw = _draw_lines if mesh.cell_type == "interval" else _draw_maps
    figure = draw(place, rows)
    numbers = [text for name in layouts for text in _numbers(name, layouts[name], samples)]
    if caption := textwrap.fill(";    ".join(numbers), int(11 * figure.get_figwidth())):
        figure.text(0.5, 1.01, caption, size=11, ha="center", va="bottom", **_TEXT)
    return _save(figure, path, "tight" if caption else None)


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


def _rows(name: str, layout: Layout, place: Placement, samples: list[Any]) -> list[_Row]:
    if any(np.shape(sample.get(name, ())) != (layout.size,) for sample in samples):
        raise InputError(f"'{name}' needs a prediction and a reference of shape ({layout.size},).")
    rows = []
    for label, part in subdivision.named_parts(name, layout):
        nodes = subdivision.polynomial_nodes(part)
        if nodes is None or subdivision.is_uniform(part):
            continue
        fields = [np.asarray(sample[name], float) for sample in samples]
        fields = [np.where(np.isfinite(field), field, np.nan) for field in fields]
        titles = [""]
        if len(fields) > 1:
            fields.append(fields[0] - fields[1])
            norm, error = np.sqrt(place.squared_norms(part, np.stack(fields[1:])))
            share = f" ({100 * error / norm:.3g} % in L²)" if norm > 0 else ""
            titles = ["Prediction", "Reference", "Error" + share]
        values = [place.values(part, f).reshape(len(nodes.points), -1) for f in fields]
        if part.is_complex:
            label, values = f"Re {label}", [*(v.real for v in values[:2]), *values[2:]]
        rows.append(_Row(label if values[0].shape[1] == 1 else f"|{label}|", titles, nodes, values))
    return rows


def _numbers(name: str, layout: Layout, samples: list[Any]) -> Iterator[str]:
    for label, part in subdivision.named_parts(name, layout):
        if not subdivision.polynomial_nodes(part) and part.real.dofs.size <= _MOST_NUMBERS:
            values = [subdivision.nodal_values(part, np.asarray(s[name])).ravel() for s in samples]
            own, *reference = (", ".join(f"{x:.4g}" for x in numbers) for numbers in values)
            yield f"{label} = {own}" + "".join(f" (reference {text})" for text in reference)


def _scalar(values: np.ndarray) -> np.ndarray:
    is_signed = values.shape[-1] == 1 and np.isrealobj(values)
    return values[..., 0] if is_signed else np.linalg.norm(values, axis=-1)


def _draw_lines(place: Placement, rows: list[_Row]) -> Figure:
    mesh, count = place.rest, len(rows[0].values)
    figure = Figure((max(count, 2) * _PANEL + 1, 2.6 * len(rows)), layout="constrained")
    points = np.linspace(0, 1, max(2, 2000 // len(mesh.cells)))[:, None]

    def line(nodes: Nodes, values: np.ndarray) -> np.ndarray:
        """Each cell is a stroke of its own, so that jumps and gaps show."""
        if not nodes.tdim:
            return _scalar(values[nodes.cells[:, 0]])
        strokes = _scalar(subdivision.evaluate(nodes, values, points))
        return np.pad(strokes, [(0, 0), (0, 1)], constant_values=np.nan).ravel()

    axis = np.ptp(mesh.points, axis=0).argmax()
    for row, panels in zip(rows, figure.subplots(len(rows), count, squeeze=False), strict=True):
        home = place.geometry(row.nodes.submesh)
        x, style = line(home, home.points[:, [axis]]), "-" if home.tdim else "o"
        if count > 1:
            panels[1].sharey(panels[0])
        panels[0].set_ylabel(row.label, size=13, **_TEXT)
        for axes, title, values, colour in zip(
            panels, row.titles, row.values, (0, 0, 1), strict=False
        ):
            y = line(row.nodes, values)
            axes.plot(x, y, style, color=_COLOURS[colour], solid_capstyle="round")
            axes.set_title(title, size=11, **_TEXT)
            _tidy(axes)
    return figure


def _draw_maps(place: Placement, rows: list[_Row]) -> Figure:
    mesh = place.rest
    homes = subdivision.meshes_of(mesh, (row.nodes for row in rows))
    frame, size = place.geometry() if {*homes} - {mesh} else None, round(1.5 * _PANEL * _DPI)
    rasters = {home: Raster(place.geometry(home), size, frame) for home in {mesh, *homes}}
    whole, is_compared = rasters[mesh], len(rows[0].values) > 1
    height, width = _PANEL * np.array(whole.shape) / max(whole.shape)
    # In inches: the margin for the label, and the room for a panel and for a row.
    margin, across, down = 0.55 if is_compared else 0.25, max(width, 2.0) + 0.25, height + 0.95
    count = sum(len(row.values) for row in rows)
    lines, bar = -(-count // 3), across - 0.65
    figure = Figure((margin + min(count, 3) * across, lines * down + 0.15))

    def box(*inches: float) -> Axes:
        return figure.add_axes(tuple(np.divide(inches, np.tile(figure.get_size_inches(), 2))))

    for index, (row, home) in enumerate(zip(rows, homes, strict=True)):
        line, column = divmod(index * len(row.values), 3)
        start, bottom = margin + column * across, 0.72 + down * (lines - 1 - line)
        raster, has_contours = rasters[home], row.nodes.degree > 0 and home.tdim > 1
        images = [_scalar(raster.image(row.nodes, values)) for values in row.values]
        scales = [_colours(np.stack(images[:2]))] * len(images)
        if is_compared:
            images[2] = abs(images[2])
            scales[2] = _colours(images[2], "magma")
        for panel, (title, image) in enumerate(zip(row.titles, images, strict=True)):
            axes = box(start + panel * across + (across - 0.25 - width) / 2, bottom, width, height)
            if home is not mesh:
                grey = (1 + whole.light) / 2.2
                axes.imshow(grey, "gray", vmin=0, vmax=1, origin="lower", aspect="auto")
            _draw_map(axes, image, raster.light, scales[panel], has_contours and panel < 2)
            axes.set_title(title or row.label, size=11, **_TEXT)
        if is_compared:
            _draw_bar(box(start + 0.2, bottom - 0.2, across + bar, 0.09), scales[0], 7)
            x, y = np.array([margin / 2, bottom + height / 2]) / figure.get_size_inches()
            turn = 90 if len(row.label) > 3 else 0
            figure.text(x, y, row.label, size=14, rotation=turn, ha="center", va="center", **_TEXT)
        last = start + (len(images) - 1) * across
        _draw_bar(box(last + 0.2, bottom - 0.2, bar, 0.09), scales[-1], 4)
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


def _save(figure: Figure, path: str | Path, bounds: str | None = None) -> Figure:
    with replacing(Path(path)) as temporary:
        figure.savefig(temporary, dpi=_DPI, facecolor="white", bbox_inches=bounds)
    return figure
