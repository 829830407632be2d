"""A problem's complex Functions, forms and constraints as real ones."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import basix.ufl
import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import common, cpp, fem, graph, mesh
from ufl.algorithms import extract_type

from fxpils.core.constraints import Constraint
from fxpils.core.maps import SparseMap, Table
from fxpils.core.spaces import Layout
from fxpils.errors import InputError
from fxpils.forms.assembly import Blocks, Coefficient, cell_dofs, values_of
from fxpils.forms.measures import fix_quadrature
from fxpils.forms.pairs import Pair, rewrite
from fxpils.forms.spaces import layout_of
from fxpils.inputs.distribution import Distribution

Terminals = dict[ufl.core.expr.Expr, Pair]


class Realification:
    """Real stand-ins for the unknowns and inputs, and forms rewritten in them.

    In a complex build of DOLFINx everything has a complex dtype, so values decide what is complex.
    The forms must have their quadrature fixed.

    Attributes:
        originals: The user's unknowns and inputs.
        complex_names: The unknowns and inputs that take complex values.
        twins: For each unknown and input, itself if it is real, or else a real one with its
            values. Those of a complex one are its real and imaginary parts in turn.
    """

    def __init__(
        self,
        forms: Iterable[ufl.Form],
        unknowns: dict[str, fem.Function],
        inputs: Mapping[str, Distribution],
        feedback: dict[str, str],
        constraints: dict[str, Constraint],
    ) -> None:
        self.originals = unknowns | {name: d.target for name, d in inputs.items()}
        self.complex_names = {name for name, d in inputs.items() if d.is_complex}
        data = [u.x.array for u in unknowns.values()]
        data += [constraint.values.values for constraint in constraints.values()]
        if (
            self.complex_names
            or any(map(_has_imaginary_part, data))
            or any(map(self._has_complex_data, forms))
        ):
            states = [name for name in feedback if _has_complex_dtype(self.originals[name])]
            self.complex_names |= {*unknowns, *states}
        for name, original in self.originals.items():
            if name in self.complex_names and not _has_complex_dtype(original):
                raise InputError(
                    f"The problem has complex scalars, but '{name}' is real. Create it with "
                    "dtype=np.complex128."
                )
        self.twins: dict[str, Coefficient] = {}
        self._terminals: Terminals = {}
        for name, original in self.originals.items():
            if name in self.complex_names:
                self.twins[name] = twin = _paired(original)
                self._terminals[original] = _parts(twin, original.ufl_shape)
            else:
                self.twins[name] = twin = _real_part(original)
                self._terminals[original] = Pair.of(twin)

    def _has_complex_data(self, form: ufl.Form) -> bool:
        return bool(extract_type(form, ufl.classes.ComplexValue)) or any(
            _has_imaginary_part(values_of(fixed)) for fixed in self._fixed([form])
        )

    def _fixed(self, forms: Iterable[ufl.Form]) -> list[Coefficient]:
        """In the order of their creation, by which ``Physics`` knows their twins."""
        found = {c for form in forms for c in extract_type(form, (fem.Function, fem.Constant))}
        return sorted(found - set(self.originals.values()), key=lambda c: c.count())

    def forms(self, forms: Sequence[ufl.Form]) -> list[ufl.Form]:
        """Linear or bilinear forms, whose rows are the real and imaginary parts of the originals'.

        Basis functions are real, so those are Re F(v₁) + Im F(v₂) for a pair of test functions.
        """
        terminals = self._with_fixed(forms)
        if not self.complex_names:
            return [_form(self._integrals(form, terminals)[0]) for form in forms]
        results = []
        for form in forms:
            test, *trial = form.arguments()
            v, known = _argument(test), terminals | {u: _argument(u) for u in trial}
            real = self._integrals(form, known | {test: Pair.of(v.real)})[0]
            imaginary = self._integrals(form, known | {test: Pair.of(v.imag)})[1]
            results.append(fix_quadrature(_form(real + imaginary)))
        return results

    def blocks(self, rows: Blocks) -> Blocks:
        """The same for a matrix of forms. Of those for a real problem, the real parts count."""

        def block(form: ufl.Form | None) -> ufl.Form | None:
            return None if form is None or (real := self.forms([form])[0]).empty() else real

        return [[block(form) for form in row] for row in rows]

    def functional(self, form: ufl.Form) -> list[ufl.Form]:
        """Its real part, and its imaginary part if it or the problem is complex."""
        real, imaginary = map(_form, self._integrals(form, self._with_fixed([form])))
        return [real, imaginary] if self.complex_names or not imaginary.empty() else [real]

    def expression(self, expression: ufl.core.expr.Expr) -> Pair:
        """The same for one whose tensor algebra and derivatives have been expanded."""
        return rewrite(expression, self._with_fixed([expression]), bool(self.complex_names))

    def _with_fixed(self, forms: Sequence[ufl.Form]) -> Terminals:
        terminals = dict(self._terminals)
        for fixed in filter(_has_complex_dtype, self._fixed(forms)):
            values, zero = values_of(fixed), ufl.zero(fixed.ufl_shape)
            real = _like(fixed, values.real) if values.real.any() or not values.any() else zero
            terminals[fixed] = Pair(real, _like(fixed, values.imag) if values.imag.any() else zero)
        return terminals

    def _integrals(self, form: ufl.Form, terminals: Terminals) -> tuple[list, list]:
        pairs = [
            (integral, rewrite(integral.integrand(), terminals, bool(self.complex_names)))
            for integral in form.integrals()
        ]
        return (
            [integral.reconstruct(integrand=pair.real) for integral, pair in pairs],
            [integral.reconstruct(integrand=pair.imag) for integral, pair in pairs],
        )

    def layout(self, name: str, domain: mesh.Mesh) -> Layout:
        layout = layout_of(name, self.originals[name], domain)
        return layout.complexified() if name in self.complex_names else layout

    def constraint(self, constraint: Constraint) -> Constraint:
        """One on the user's own Functions, as one on their twins."""
        values = constraint.values.values
        if not self.complex_names:
            return replace(constraint, values=Table(np.ascontiguousarray(values.real)))

        def on_pairs(map: SparseMap, columns: int) -> SparseMap:
            return SparseMap(sp.csr_array(sp.kron(map.matrix, sp.eye_array(2, columns), "csr")))

        return replace(
            constraint,
            fixed=(2 * constraint.fixed[:, None] + np.arange(2)).ravel(),
            values=Table(values.astype(np.complex128).view(np.float64)),
            sources={
                name: on_pairs(source, 2 if name in self.complex_names else 1)
                for name, source in constraint.sources.items()
            },
            links=constraint.links and on_pairs(constraint.links, 2),
        )


def _has_imaginary_part(values: np.ndarray) -> bool:
    return np.iscomplexobj(values) and bool(values.imag.any())


def _has_complex_dtype(coefficient: Coefficient) -> bool:
    return np.iscomplexobj(values_of(coefficient))


def _form(integrals: list[ufl.Integral]) -> ufl.Form:
    return ufl.Form([x for x in integrals if not isinstance(x.integrand(), ufl.classes.Zero)])


def _real_part(coefficient: Coefficient) -> Coefficient:
    is_complex = _has_complex_dtype(coefficient)
    return _like(coefficient, values_of(coefficient).real) if is_complex else coefficient


def _like(original: Coefficient, values: np.ndarray) -> Coefficient:
    if isinstance(original, fem.Constant):
        return fem.Constant(original.ufl_domain(), np.array(values).reshape(original.ufl_shape))
    return _function(original.function_space, original.name, values)


def _paired(original: Coefficient) -> Coefficient:
    values = values_of(original).astype(np.complex128).view(np.float64)
    if isinstance(original, fem.Constant):
        return fem.Constant(original.ufl_domain(), values.reshape(*original.ufl_shape, 2))
    return _function(_paired_space(original.function_space), original.name, values)


def _argument(argument: ufl.Argument) -> Pair:
    space = _paired_space(argument.ufl_function_space())
    return _parts(ufl.Argument(space, argument.number()), argument.ufl_shape)


def _function(space: fem.FunctionSpace, name: str, values: np.ndarray) -> fem.Function:
    function = fem.Function(space, name=name, dtype=np.float64)
    function.x.array[:] = values
    return function


def _paired_space(space: fem.FunctionSpace) -> fem.FunctionSpace:
    """Two copies of a space, numbered so that its vectors are complex ones in memory."""
    element, dofs = space.ufl_element(), cell_dofs(space)
    if element.is_real:  # Basix cannot mix these.
        shape = (*space.value_shape, 2)
        return fem.functionspace(space.mesh, basix.ufl.real_element(element.cell_type, shape))
    pair = fem.functionspace(space.mesh, basix.ufl.mixed_element([element, element]))
    size = space.dofmap.index_map.size_local * space.dofmap.index_map_bs
    cells = graph.adjacencylist(np.hstack([2 * dofs, 2 * dofs + 1]))._cpp_object
    indices = common.IndexMap(space.mesh.comm, 2 * size)
    dofmap = cpp.fem.DofMap(pair.dofmap.dof_layout, indices, 1, cells, 1)
    inner = cpp.fem.FunctionSpace_float64(space.mesh._cpp_object, pair.element._cpp_object, dofmap)
    return fem.FunctionSpace(space.mesh, pair.ufl_element(), inner)


def _parts(twin: ufl.core.expr.Expr, shape: tuple[int, ...]) -> Pair:
    """A mixed element has them one after the other, and anything else on its last axis."""

    def part(which: int, *index: int) -> ufl.core.expr.Expr:
        if len(index) < len(shape):
            return ufl.as_tensor([part(which, *index, i) for i in range(shape[len(index)])])
        if isinstance(twin, fem.Constant) or not twin.ufl_element().is_mixed:
            return twin[*index, which]
        return twin[int(np.ravel_multi_index((which, *index), (2, *shape)))]

    return Pair(part(0), part(1))
