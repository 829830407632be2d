"""A mesh's motion as a polynomial in the parameters of its script."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from fxpils.core.cells import Nodes
from fxpils.core.designs import PolynomialTerm
from fxpils.core.maps import Table
from fxpils.meshes.extension import Extension
from fxpils.meshes.tracing import Tracer

# Nodes are placed to these shares of the part's size and of their own cell's, whichever is less.
OF_PART, OF_CELL = 1e-5, 3e-4
ACCEPTED = 100  # times as much, where no polynomial does better
MOST_DEGREE, MOST_DESIGNS = 16, 600

Powers = tuple[int, ...]


class Interpolant:
    """Interpolation on a sparse grid that grows where it gains most (Gerstner and Griebel, 2003).

    With Leja's points, each further product in Newton's form costs one design.

    Args:
        names: Those of the inputs.
        box: Their lower and upper bounds.
        function: From a design to a vector, in units of the error that it may have.
    """

    def __init__(
        self, names: list[str], box: np.ndarray, function: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        points, scales = _leja_points()
        self._names, self._function = names, function
        half = (box[1] - box[0])[:, None] / 2
        self._knots = box.mean(axis=0)[:, None] + half * points
        self._knots[:, 1:3] = box.T  # exactly
        self._scales = scales / np.where(half, half, 1)
        self._varying = np.flatnonzero(half)
        first = (0,) * len(names)
        self._surpluses = {first: function(self._knots[:, 0])}
        self._open = {
            first: np.inf
        }  # the size of each surplus whose successors are yet to be tried

    def fit(self, designs: np.ndarray) -> tuple[np.ndarray, float]:
        """Grow until it is right at these other designs. Returns the worst, and its error."""
        exact, threshold = np.stack([self._function(design) for design in designs]), 0.5
        while True:
            while self._can_grow and max(self._open.values()) > threshold:
                self._refine(max(self._open, key=self._open.__getitem__))
            errors = np.abs(self._at(designs) - exact).max(axis=1)
            if errors.max() <= 1 or not self._can_grow:
                return designs[errors.argmax()], errors.max()
            # A surplus can vanish by chance, and hide its successors.
            threshold /= 2
            self._refine(min(self._open, key=sum))

    def term(self, smallest: float = 0.0) -> PolynomialTerm:
        """The polynomial, without the products that add less than ``smallest``."""
        kept = [p for p, s in self._surpluses.items() if not any(p) or np.abs(s).max() >= smallest]
        powers, shapes = np.transpose(kept), np.stack([self._surpluses[p] for p in kept])
        degree = max(1, powers.max())
        arrays = self._knots[:, :degree], self._scales[:, :degree], powers, shapes
        return PolynomialTerm(self._names, *map(Table, arrays))

    @property
    def _can_grow(self) -> bool:
        return bool(self._open) and len(self._surpluses) < MOST_DESIGNS

    def _at(self, designs: np.ndarray) -> np.ndarray:
        return displacements(self.term(), designs)

    def _refine(self, powers: Powers) -> None:
        del self._open[powers]
        if successors := list(self._successors(powers)):
            designs = self._knots[np.arange(len(powers)), successors]
            for new, design, known in zip(successors, designs, self._at(designs), strict=True):
                self._surpluses[new] = self._function(design) - known
                self._open[new] = np.abs(self._surpluses[new]).max()

    def _successors(self, powers: Powers) -> Iterator[Powers]:
        steps = np.eye(len(powers), dtype=int)
        for new in powers + steps[self._varying]:
            before = map(tuple, (new - steps[new > 0]).tolist())
            is_ready = all(p in self._surpluses and p not in self._open for p in before)
            if is_ready and new.max() <= MOST_DEGREE:
                yield tuple(new.tolist())


def _leja_points() -> tuple[np.ndarray, np.ndarray]:
    """Those of [-1, 1], and the slopes that make each product of factors one at the next."""
    grid, points, heights = np.linspace(-1, 1, 2001), [0.0], [1.0]
    for _ in range(MOST_DEGREE):
        products = np.prod(grid[:, None] - points, axis=1)
        points.append(grid[best := np.abs(products).argmax()])
        heights.append(products[best])
    return np.array(points), np.divide(heights[:-1], heights[1:])


def displacements(term: PolynomialTerm, designs: np.ndarray) -> np.ndarray:
    return term.products(torch.from_numpy(designs)).numpy() @ term.shapes.values


def tolerances(mesh: Nodes, tracer: Tracer) -> np.ndarray:
    """How far each traced node may be from its place, ``(traced nodes, 1)``."""
    limits = np.full(len(mesh.points), OF_PART * tracer.size)
    sizes = np.ptp(mesh.points[mesh.cells], axis=1).max(axis=1, keepdims=True)
    np.minimum.at(limits, mesh.cells, OF_CELL * sizes)
    return limits[tracer.is_traced, None]


def on_all_nodes(tracer: Tracer, traced: np.ndarray) -> np.ndarray:
    """From ``(samples, traced nodes, gdim)`` to displacements that leave the others at rest."""
    whole = np.zeros((len(traced), len(tracer.is_traced), traced.shape[2]))
    whole[:, tracer.is_traced] = traced
    return whole


def extended(
    mesh: Nodes, tracer: Tracer, term: PolynomialTerm, extremes: np.ndarray, marks: np.ndarray
) -> tuple[PolynomialTerm, Extension]:
    """A polynomial for the whole mesh, whose inside is made to bear the ``extremes``."""
    shapes = term.shapes.values.reshape(len(term.shapes.values), -1, mesh.points.shape[1])
    shapes = on_all_nodes(tracer, shapes * tolerances(mesh, tracer))
    extension = Extension(mesh, tracer.free_directions(shapes, mesh.periodic, marks))
    term = replace(term, shapes=Table(shapes.reshape(len(shapes), -1)))
    extension.adapt(displacements(term, extremes))
    return replace(term, shapes=Table(extension(term.shapes.values))), extension
