"""The arguments of a problem, checked and brought to one shape."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import ufl
from dolfinx import default_scalar_type, fem, mesh
from ufl.algorithms import extract_type

from fxpils import memory
from fxpils.core.constraints import Constraint
from fxpils.core.residual import BatchedForm
from fxpils.core.spaces import union
from fxpils.errors import InputError
from fxpils.forms.assembly import Coefficient
from fxpils.forms.displacement import meshes_of
from fxpils.forms.measures import fix_quadrature
from fxpils.inputs.distribution import Distribution


def as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def is_empty(form: Any) -> bool:
    return form is None or isinstance(form, ufl.ZeroBaseForm) or _check_ufl(form).empty()


def _check_ufl(form: Any) -> ufl.Form:
    if isinstance(form, fem.Form):
        raise InputError(
            "This form is compiled, and DOLFINx does not keep the UFL that it came from. Pass "
            "what you gave to fem.form: for a = fem.form(inner(u, v) * dx), inner(u, v) * dx."
        )
    if not isinstance(form, ufl.Form):
        raise InputError(
            f"Expected a UFL form, but got a {type(form).__name__}. Integrate it with a measure "
            "such as ufl.dx."
        )
    return form


def pinned(form: ufl.Form) -> ufl.Form:
    """A user's form with its quadrature fixed. It may be complex."""
    return fix_quadrature(form, keep_complex=True)


def split_blocks(form: Any) -> Any:
    """A form on a ``ufl.MixedFunctionSpace`` as its blocks; anything else as it is."""
    mixed = isinstance(form, ufl.Form) and any(a.part() is not None for a in form.arguments())
    return ufl.extract_blocks(form) if mixed else form


def block_rows(form: Any) -> list[list[ufl.Form | None]]:
    """A bilinear form as rows of blocks, with ``None`` for the empty ones."""
    rows = [as_list(row) for row in as_list(split_blocks(form))]
    return [[None if is_empty(block) else pinned(block) for block in row] for row in rows]


def named_unknowns(functions: Any) -> dict[str, fem.Function]:
    unknowns = as_list(functions)
    if not all(isinstance(u, fem.Function) for u in unknowns):
        raise InputError("The unknown must be a dolfinx.fem.Function, or a list of them.")
    names = ["u"] if [u.name for u in unknowns] == ["f"] else [u.name for u in unknowns]
    if len(set(names)) < len(names):
        raise InputError(
            f"The unknowns are named {names}. Give each its own name: fem.Function(V, name='u')."
        )
    for name, u in zip(names, unknowns, strict=True):
        if u.function_space.mesh.comm.size > 1:
            raise InputError(
                "The mesh is distributed over MPI ranks, but each rank needs all of it. Create it "
                "with MPI.COMM_SELF, as fx.read_mesh does."
            )
        if u.x.array.dtype not in (np.float64, np.complex128):
            raise InputError(
                f"'{name}' has single precision ({u.x.array.dtype}), but fxpils assembles in "
                "float64. Create the mesh in float64, and Functions in that or complex128."
            )
    return dict(zip(names, unknowns, strict=True))


def conditions(bcs: Any, unknowns: dict[str, fem.Function]) -> tuple[list[Any], list[list[str]]]:
    """All of them, and the unknowns that each may be for: one, if they come in a list for each."""
    bcs = as_list(bcs or [])
    if len(unknowns) == 1 or not any(isinstance(own, list | tuple) for own in bcs):
        return bcs, [list(unknowns)] * len(bcs)
    if len(bcs) != len(unknowns):
        raise InputError(
            f"bcs has lists in it, and {len(bcs)} entries for the unknowns {list(unknowns)}. Give "
            "a list of conditions for each unknown, which may be empty, or one flat list."
        )
    pairs = [(bc, [name]) for name, own in zip(unknowns, bcs, strict=True) for bc in as_list(own)]
    return [bc for bc, _ in pairs], [names for _, names in pairs]


def check_dirichlet_types(bcs: list[Any], unknowns: dict[str, fem.Function]) -> None:
    dtypes = [u.x.array.dtype for u in unknowns.values()]
    for index, dtype in _dirichlet_types(bcs).items():
        if dtype not in dtypes:
            raise InputError(
                f"bcs[{index}] has {dtype} values, but the unknown is {dtypes[0]}. Give both one "
                f"dtype, as in fem.dirichletbc(np.{dtypes[0]}(0), ...)."
            )


def _dirichlet_types(bcs: list[Any]) -> dict[int, np.dtype]:
    given = {index: bc.g for index, bc in enumerate(bcs) if isinstance(bc, fem.DirichletBC)}
    return {index: (g.x.array if hasattr(g, "x") else g.value).dtype for index, g in given.items()}


def check_memory(unknowns: dict[str, fem.Function]) -> None:
    spaces = [u.function_space for u in unknowns.values()]
    per_cell = sum(space.element.space_dimension for space in spaces)
    dofs = sum(u.x.array.size for u in unknowns.values())
    entries = len(spaces[0].dofmap.list) * per_cell**2
    needed = memory.problem_bytes(entries, dofs, spaces[0].mesh.topology.dim)
    memory.require(
        needed, f"A problem of {dofs:,} unknowns", "Use a coarser mesh or a lower degree."
    )


def residual_blocks(form: Any, unknowns: dict[str, fem.Function]) -> dict[str, ufl.Form]:
    """One linear form for each unknown, with its quadrature fixed."""
    blocks = as_list(split_blocks(form))
    if len(blocks) != len(unknowns):
        raise InputError(
            f"There are {len(blocks)} residual forms for {len(unknowns)} unknowns. Pass one form "
            "for each unknown, in the same order."
        )
    for block, (name, u) in zip(blocks, unknowns.items(), strict=True):
        if is_empty(block):
            raise InputError(f"The problem is singular: '{name}' has no equation. Give it one.")
        spaces = [argument.ufl_function_space() for argument in block.arguments()]
        if len(spaces) != 1:
            raise InputError(
                f"The form for '{name}' has {len(spaces)} arguments, but a residual has only a "
                "test function. Write it with the unknown Function, or use fx.LinearProblem(a, L)."
            )
        if spaces[0].ufl_element() != u.function_space.ufl_element():
            raise InputError(
                f"The form for '{name}' is tested on another space than that of '{name}'. List "
                "the forms in the order of the unknowns."
            )
    for name, u in unknowns.items():
        if not any(u in block.coefficients() for block in blocks):
            raise InputError(f"The unknown '{name}' is not in the form. Pass the one that is.")
    return {name: pinned(block) for name, block in zip(unknowns, blocks, strict=True)}


def input_targets(
    inputs: Mapping[str, Distribution] | None, unknowns: dict[str, fem.Function]
) -> dict[str, Coefficient]:
    """The Function or Constant that each input fills."""
    example = "inputs={'f': fx.GaussianField(f, length=0.2)}"
    if not inputs or not isinstance(inputs, Mapping):
        raise InputError(f"An operator needs something that varies. Pass, say, {example}.")
    taken: dict[str, Coefficient] = dict(unknowns)
    for name, distribution in inputs.items():
        if not isinstance(name, str) or not isinstance(distribution, Distribution):
            raise InputError(f"The input {name!r} is not a named distribution, as in {example}.")
        if name in taken:
            raise InputError(f"'{name}' names both an input and an unknown. Rename one of them.")
        for other, target in taken.items():
            if target is distribution.target:
                raise InputError(f"'{name}' and '{other}' are one object. Give each its own.")
        taken[name] = distribution.target
    return {name: taken[name] for name in inputs}


def whole_mesh(forms: Iterable[ufl.Form]) -> mesh.Mesh:
    """The mesh of which any others in the forms are submeshes."""
    meshes = [other for form in forms for other in meshes_of(form)]
    return max(meshes, key=lambda m: (m.topology.dim, len(m.geometry.dofmaps[0])))


def input_support(
    name: str, forms: Iterable[BatchedForm], constraints: dict[str, Constraint], otherwise: int = 0
) -> np.ndarray:
    """The dofs of an input that the forms or the Dirichlet conditions read, or else so many."""
    read = [form.support(name) for form in forms]
    read += [c.supports[name] for c in constraints.values() if name in c.supports]
    support = union(read)
    support = support if support.size else np.arange(otherwise)
    if not support.size:
        raise InputError(
            f"Nothing uses the input '{name}': it is in neither the form nor a boundary "
            "condition. Use it there, or remove the input. If only an output reads it, apply it to "
            "that result yourself."
        )
    return support


def linear_residual(
    a: Any, L: Any, u: Any, bcs: Any = ()
) -> tuple[list[ufl.Form | None], list[fem.Function]]:
    """The blocks of ``a(u, v) - L(v)``, and the unknowns, which are made if ``u`` is ``None``."""
    rows, loads = block_rows(a), as_list(split_blocks(L))
    if L is None or (isinstance(L, ufl.Form) and len(loads) < len(rows)):
        loads += [None] * (len(rows) - len(loads))
    blocks = [block for row in rows for block in row if block is not None]
    square = all(len(row) == len(rows) for row in rows) and len(loads) == len(rows)
    if not square or any(len(block.arguments()) != 2 for block in blocks):
        raise InputError(
            "a must be a bilinear form and L a linear one, or a square nested list of them and a "
            "list as long. For a residual written with a Function, use fx.Problem(F, u)."
        )
    spaces = []
    for index, column in enumerate(zip(*rows, strict=True)):
        trials = [block.arguments()[1] for block in column if block is not None]
        if not trials:
            raise InputError(f"The problem is singular: column {index} of a is empty. Fill it.")
        spaces.append(trials[0].ufl_function_space())
    names = ["u"] if len(spaces) == 1 else [f"u{index}" for index in range(len(spaces))]
    loads = [None if is_empty(load) else pinned(load) for load in loads]
    forms = [form for form in (*blocks, *loads) if form is not None]
    if u is None:
        dtype = _scalar_type(forms, [bc for own in as_list(bcs or []) for bc in as_list(own)])
        u = [fem.Function(V, name=n, dtype=dtype) for V, n in zip(spaces, names, strict=True)]
    unknowns = list(named_unknowns(u).values())
    if [f.ufl_element() for f in unknowns] != [space.ufl_element() for space in spaces]:
        raise InputError("u must have one Function for each trial space of a, in the same order.")
    data = [c for form in forms for c in form.coefficients()]
    if any(c is f for c in data for f in unknowns):
        raise InputError(
            "The unknown is also a coefficient of a or L. For a time step, keep the previous state "
            "in a Function of its own and pass feedback=; for a nonlinear form use fx.Problem."
        )
    residual = []
    for row, load in zip(rows, loads, strict=True):
        terms = [
            ufl.replace(block, {block.arguments()[1]: unknown})
            for block, unknown in zip(row, unknowns, strict=True)
            if block is not None
        ]
        terms += [] if load is None else [-load]
        residual.append(sum(terms[1:], terms[0]) if terms else None)
    return residual, unknowns


def _scalar_type(forms: list[ufl.Form], bcs: list[Any]) -> np.dtype:
    """That of the build, unless something is complex."""
    dtypes = [c.dtype for form in forms for c in (*form.coefficients(), *form.constants())]
    dtypes += _dirichlet_types(bcs).values()
    values = [bc.expression for bc in bcs if hasattr(bc, "expression")]
    dtypes += [c.dtype for x in values for c in extract_type(x, (fem.Function, fem.Constant))]
    if any(extract_type(x, ufl.classes.ComplexValue) for x in (*forms, *values)):
        dtypes.append(np.complex128)
    return np.result_type(default_scalar_type, *dtypes)
