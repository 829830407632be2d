"""What an operator knows of its problem: the fields, their geometry and the constraints."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.cells import Nodes, laplacian
from fxpils.core.constraints import Constraint, Gauge
from fxpils.core.lattice import in_unit_box
from fxpils.core.maps import SparseMap
from fxpils.core.outputs import DISPLACEMENT, MovedIntegrals, Output
from fxpils.core.residual import BatchedForm
from fxpils.core.spaces import Fields, Layout, Part, nodes_of, union
from fxpils.core.stepping import Stepping


@dataclass(eq=False)
class Physics:
    """The form and its fixed data, in terms that any mesh of the domain shares.

    Attributes:
        form: A digest of the integrands and their literal numbers, under the version of UFL
            that expanded them.
        constants: The value of each fixed ``Constant``, in the order of their creation.
        functions: For each fixed ``Function``, the cells' midpoints and its values there.
        regions: For each tagged measure, such as ``ds(2)``, the mesh's nodes that it touches.
        differentiated: The parts of the unknowns whose derivatives the form uses.
    """

    form: dict[str, str]
    constants: list[np.ndarray]
    functions: list[tuple[np.ndarray, np.ndarray]]
    regions: dict[str, np.ndarray]
    differentiated: list[str]


@dataclass(eq=False)
class Signature:
    """The inputs and unknowns of a problem on one mesh.

    Attributes:
        mesh: The nodes of the mesh's geometry.
        inputs: Each input's layout.
        unknowns: Each unknown's layout.
        support: For each input, the dofs that the problem reads. Networks see no others.
        constraints: For each unknown, its Dirichlet values and gauge.
        features: For each part of an unknown, ``(nodes, features)`` that describe where a node
            lies relative to the boundary, and that converge as the mesh is refined.
        feedback: For a time step, the unknown, output or input that becomes each state of the next.
        physics: The form and its fixed data, unless a file of version 1 is the source.
        outputs: The quantities that follow from a solution.
        motion: The displacement of the mesh's nodes, from the inputs, if they move it.
        moved_integrals: The norms and means on that moving mesh.
        starts: For the states that a roll-out may leave out, their dofs or the input they equal.
        changing: The inputs that have a history.
    """

    mesh: Nodes
    inputs: dict[str, Layout]
    unknowns: dict[str, Layout]
    support: dict[str, np.ndarray]
    constraints: dict[str, Constraint]
    features: dict[str, np.ndarray]
    feedback: dict[str, str]
    physics: Physics | None = None
    outputs: dict[str, Output] = field(default_factory=dict)
    motion: BatchedForm | None = None
    moved_integrals: MovedIntegrals | None = None
    starts: dict[str, np.ndarray | str] = field(default_factory=dict)
    changing: list[str] = field(default_factory=list)

    @cached_property
    def results(self) -> dict[str, Layout]:
        """The layouts of the unknowns and the outputs."""
        return self.unknowns | {name: output.layout for name, output in self.outputs.items()}

    @property
    def reported(self) -> dict[str, Layout]:
        """The layouts of the outputs that a prediction can get wrong, unlike a clock's time."""
        times = [self.feedback[name] for name in self.stepping.clocks]
        return {name: output.layout for name, output in self.outputs.items() if name not in times}

    def placed(self, inputs: Fields) -> Fields:
        """The inputs as forms read them: with the mesh's displacement, if it moves."""
        if self.motion is None or DISPLACEMENT in inputs:
            return inputs
        return inputs | {DISPLACEMENT: self.motion(inputs)}

    def evaluate(
        self, solution: Fields, inputs: Fields, names: Iterable[str] | None = None
    ) -> Fields:
        """Those outputs of a solution, or all."""
        names = list(self.outputs if names is None else names)
        fields = solution | self.placed(inputs) if names else {}
        return {name: self.outputs[name].form(fields).contiguous() for name in names}

    @cached_property
    def stepping(self) -> Stepping:
        results = [s for s in dict.fromkeys(self.feedback.values()) if s not in self.inputs]
        return Stepping(self.feedback, results, self._clocks(), self.advance)

    def _clocks(self) -> list[str]:
        reads = {
            name: set(self.outputs[source].form.supports if source in self.outputs else [source])
            for name, source in self.feedback.items()
        }
        moving = {*self.unknowns, DISPLACEMENT} | {*self.feedback.values()} - {*self.inputs}
        moving |= {name for name in reads if self.inputs[name].view.parts[0].nodes}
        for _ in reads:
            moving |= {name for name, read in reads.items() if read & moving}
        return [name for name in reads if name not in moving]

    def advance(self, solution: Fields, inputs: Fields) -> Fields:
        """The inputs of the next step. Fed-back outputs that ``solution`` lacks are evaluated."""
        missing = [name for name in self.stepping.results if name not in solution]
        known, following = inputs | solution | self.evaluate(solution, inputs, missing), {}
        for name, source in self.feedback.items():
            values, layout = known[source], self.inputs[name]
            following[name] = values if values.shape[1] == layout.size else layout.to_real(values)
        return inputs | following

    @cached_property
    def view(self) -> Signature:
        """The fields as networks see them, as values at nodes. Constraints stay with the dofs."""
        if all(layout.view is layout for layout in (self.inputs | self.unknowns).values()):
            return self
        support = dict(self.support)
        for name, layout in self.inputs.items():
            if layout.view is not layout:
                support[name] = union([layout.view_maps[1].matrix[support[name]].indices])
        inputs, unknowns = ({n: f.view for n, f in x.items()} for x in (self.inputs, self.unknowns))
        return replace(self, inputs=inputs, unknowns=unknowns, support=support, constraints={})

    def viewed(self, inputs: Fields) -> Fields:
        """Inputs as the values of ``view``."""
        return {name: self.inputs[name].to_values(dofs) for name, dofs in inputs.items()}

    @property
    def size(self) -> int:
        """The number of unknown dofs."""
        return sum(layout.size for layout in self.unknowns.values())

    @property
    def input_size(self) -> int:
        return sum(layout.size for layout in self.inputs.values())

    @cached_property
    def free(self) -> np.ndarray:
        """Which of the stacked dofs are not fixed."""
        return np.concatenate([c.free for c in self.constraints.values()])

    @cached_property
    def basis(self) -> SparseMap | None:
        """The constraints' C over the stacked dofs, unless it only keeps the ``free`` ones."""
        if not any(c.links for c in self.constraints.values()):
            return None
        return SparseMap(sp.block_diag([c.basis for c in self.constraints.values()], "csr"))

    def expand(self, change: np.ndarray) -> np.ndarray:
        """C times a stacked vector."""
        return self.basis.matrix @ change if self.basis else change * self.free

    def restrict(self, residual: np.ndarray) -> np.ndarray:
        """Cᵀ times one."""
        return residual @ self.basis.matrix if self.basis else residual * self.free

    @cached_property
    def is_read(self) -> dict[str, np.ndarray]:
        """``support`` as a mask over each input's dofs."""
        return {
            name: np.isin(np.arange(layout.size), self.support[name])
            for name, layout in self.inputs.items()
        }

    def stacked_parts(self) -> list[Part]:
        """The parts of all unknowns, with ``dofs`` as positions in a stacked vector."""
        parts, start = [], 0
        for layout in self.unknowns.values():
            parts += [replace(p, dofs=p.dofs + start) for p in layout.parts]
            start += layout.size
        return parts

    @cached_property
    def owners(self) -> np.ndarray:
        """For each stacked dof, the index of its part."""
        owners = np.empty(self.size, int)
        for index, part in enumerate(self.stacked_parts()):
            owners[part.dofs] = index
        return owners

    @cached_property
    def membership(self) -> np.ndarray:
        """``owners`` as a matrix, ``(dofs, parts)``, which sums over each part."""
        return np.eye(self.owners.max() + 1)[self.owners]

    def stack(self, solution: Fields) -> Tensor:
        """All unknowns side by side, in the order of the Jacobian's rows."""
        blocks = [solution[name] for name in self.unknowns]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=-1)

    def unstack(self, stacked: Tensor) -> Fields:
        sizes = [layout.size for layout in self.unknowns.values()]
        return dict(zip(self.unknowns, stacked.split(sizes, dim=-1), strict=True))

    def impose(self, solution: Fields, inputs: Fields) -> Fields:
        """``solution`` with its constraints. A complex one, as users have it, stays so."""
        if any(values.is_complex() for values in solution.values()):
            layouts = self.inputs | self.unknowns
            pairs = ({n: layouts[n].to_real(x) for n, x in f.items()} for f in (solution, inputs))
            return batches.to_complex(self.impose(*pairs), self.unknowns)
        inputs = self._for_constraints(inputs)
        return {name: c.impose(solution[name], inputs) for name, c in self.constraints.items()}

    def _for_constraints(self, inputs: Fields) -> Fields:
        follows = any(DISPLACEMENT in c.supports for c in self.constraints.values())
        return self.placed(inputs) if follows else inputs

    def baseline(self, name: str, inputs: Fields) -> Tensor:
        """For each component of an unknown, the constant nearest zero in its Dirichlet range."""
        constraint, like = self.constraints[name], next(iter(inputs.values()))
        level = like.new_zeros(len(like), self.unknowns[name].size)
        imposed = constraint.impose(level, self._for_constraints(inputs))
        for part in self.unknowns[name].parts:
            for dofs in part.dofs.T if part.nodes else ():
                if (given := imposed[:, dofs[constraint.prescribed[dofs]]]).numel():
                    low, high = given.aminmax(dim=1, keepdim=True)
                    level[:, dofs] = low.clamp(min=0) + high.clamp(max=0)
        return level

    def gauge(self, solution: Fields, inputs: Fields | None = None) -> Fields:
        """``solution`` with zero mean wherever a constant is undetermined.

        Here and in the norms, ``inputs`` move the mesh, which is otherwise taken as it was read.
        """
        gauged = {name: solution[name] for name in self.constraints}
        for name, gauge in ((n, c.gauge) for n, c in self.constraints.items() if c.gauge):
            gauged[name] = gauge.remove(solution[name])
            if inputs and self.moved_integrals:
                volumes = self.moved_integrals.volumes[name](self.placed(inputs))
                gauged[name] = _without_means(gauged[name], gauge, volumes)
        return gauged

    def squared_norms(self, solution: Fields, inputs: Fields | None = None) -> Fields:
        """The squared L² norm, ``(batch,)``, of each part of each unknown."""
        if inputs and self.moved_integrals:
            return _integrated(self.moved_integrals.squares, self.placed(inputs) | solution)
        norms: Fields = {}
        for name, layout in self.unknowns.items():
            norms |= layout.squared_norms(solution[name])
        return norms

    @cached_property
    def seminorms(self) -> dict[str, SparseMap]:
        """For each part whose derivatives the form uses, the matrix of their squared L² norm.

        The derivative is the element's own: its gradient, divergence or curl.
        """
        used = self.physics.differentiated if self.physics else []
        return {
            p.name: SparseMap(
                p.element.seminorm if p.element else laplacian(self.mesh, nodes_of(p))
            )
            for p in self.stacked_parts()
            if p.name in used
        }

    def squared_gradients(self, solution: Fields, inputs: Fields | None = None) -> Fields:
        """That norm, ``(batch,)``, of each of those parts."""
        if inputs and self.moved_integrals:
            moved = _integrated(self.moved_integrals.derivatives, self.placed(inputs) | solution)
            return {n: moved[n] * (x != 0) for n, x in self.squared_gradients(solution).items()}
        stacked, norms = self.stack(solution), {}
        for part in self.stacked_parts():
            if part.name in self.seminorms:
                values = stacked[:, part.dofs.T].flatten(0, 1)
                if part.nodes:  # Or 293 K would cancel.
                    values = values - values.mean(dim=1, keepdim=True)
                products = values * self.seminorms[part.name](values)
                norm = products.reshape(len(stacked), -1).sum(dim=1)
                # A field without divergence or curl leaves the rounding error of that sum.
                diagonal = values.new_tensor(self.seminorms[part.name].matrix.diagonal())
                rounding = 1e-14 * (values.square() @ diagonal).reshape(len(stacked), -1).sum(dim=1)
                norms[part.name] = norm.masked_fill(norm < rounding, 0)
        return norms

    def wave(self, part: Part) -> np.ndarray:
        """The dofs of half a wave of height one across the mesh."""
        phases = 3 * in_unit_box(self.mesh, nodes_of(part).points).sum(axis=1, keepdims=True)
        return part.to_dofs(np.cos(phases))


def _integrated(functionals: dict[str, BatchedForm], fields: Fields) -> Fields:
    fields = batches.aligned(fields)
    return {name: functional(fields)[:, 0] for name, functional in functionals.items()}


def _without_means(values: Tensor, gauge: Gauge, volumes: Tensor) -> Tensor:
    """``Gauge.remove`` for basis functions with those integrals, ``(batch, dofs)``."""
    pieces = SparseMap(1.0 * (abs(gauge.modes.matrix.T) + abs(gauge.means.matrix) > 0))
    means = pieces(volumes * values) / gauge.modes(volumes, transpose=True)
    return values - gauge.modes(means)
