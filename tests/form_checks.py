"""Small distorted meshes, and the comparison of a batched form with DOLFINx's assembly."""

from types import SimpleNamespace
from unittest import mock

import basix.ufl
import numpy as np
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

from fxpils.core import batches
from fxpils.core.protocols import samples
from fxpils.forms import terms as compiled
from fxpils.forms.assembly import Assembler, values_of
from fxpils.forms.compiler import discretize
from fxpils.forms.measures import by_mesh, fix_quadrature


def make_mesh(cell, degree=1, gdim=None):
    """A few distorted cells. Simplices list their vertices in random order; others are turned."""
    cell_type, comm, rng = mesh.CellType[cell], MPI.COMM_SELF, np.random.default_rng(0)
    tdim = mesh.cell_dim(cell_type)
    if tdim == 1:
        box = mesh.create_unit_interval(comm, 5)
    elif tdim == 2:
        box = mesh.create_unit_square(comm, 3, 2, cell_type)
    else:
        box = mesh.create_unit_cube(comm, 2, 2, 1, cell_type)
    x, cells = box.geometry.x[:, :tdim], box.geometry.dofmaps[0].copy()
    if cell in ("triangle", "tetrahedron"):
        cells = rng.permuted(cells, axis=1)
    elif tdim > 1:
        cells[::2] = cells[::2, [1, 3, 0, 2, 5, 7, 4, 6][: 2**tdim]]
    box = mesh.create_mesh(comm, cells, ufl.Mesh(box.ufl_domain().ufl_coordinate_element()), x)
    nodes = fem.functionspace(box, ("Lagrange", degree))
    x, cells = nodes.tabulate_dof_coordinates(), nodes.dofmap.list.copy()
    x = (x + 0.05 * np.sin(3 * x[:, [1, 2, 0]] + 2 * x[:, :1] * x[:, 1:2]))[:, : gdim or tdim]
    element = basix.ufl.element("Lagrange", cell, degree, shape=(x.shape[1],))
    return mesh.create_mesh(comm, cells, ufl.Mesh(element), x.copy())


def setting(cell="triangle", element=("Lagrange", 1), **mesh_options):
    """An unknown u, a field k, a number c and a vector b that vary, and a fixed field f."""
    domain = make_mesh(cell, **mesh_options)
    V, K = fem.functionspace(domain, element), fem.functionspace(domain, ("Lagrange", 1))
    s = SimpleNamespace(mesh=domain, V=V, u=fem.Function(V), v=ufl.TestFunction(V))
    s.k, s.f, s.c = fem.Function(K), fem.Function(K), fem.Constant(domain, 1.0)
    s.b = fem.Constant(domain, np.ones(domain.geometry.dim))
    s.f.interpolate(lambda x: 1 + x[0] * x[1])
    s.x, s.n = ufl.SpatialCoordinate(domain), ufl.FacetNormal(domain)
    s.varying = {"u": s.u, "k": s.k, "c": s.c, "b": s.b}
    return s


def tags(domain, dim):
    """Every entity tagged 1, 2 or 3."""
    domain.topology.create_entities(dim)
    entities = np.arange(domain.topology.index_map(dim).size_local, dtype=np.int32)
    return mesh.meshtags(domain, dim, entities, entities % 3 + 1)


def random_fields(varying, batch=2, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: torch.tensor(rng.uniform(0.2, 0.8, (values_of(x).size, batch))).T
        for name, x in varying.items()
    }


def assemble(form, varying, fields, entity_maps=()):
    parts, rows = fem.form(by_mesh(form), entity_maps=entity_maps), []
    for i in range(len(fields["u"])):
        for name, coefficient in varying.items():
            values_of(coefficient)[:] = fields[name][i].detach()
        rows.append(
            [fem.assemble_vector(x).array if x.rank else [fem.assemble_scalar(x)] for x in parts]
        )
    return np.sum(rows, axis=1)


def assert_close(actual, expected, tolerance=1e-10):
    assert np.isfinite(expected).all() and abs(expected).max() > 0
    np.testing.assert_allclose(actual.detach(), expected, 0, tolerance * abs(expected).max())


def positional(batched, names):
    return lambda *tensors: batched(dict(zip(names, tensors, strict=True)))


def discretized(form, varying, budget, entity_maps=()):
    with mock.patch.object(compiled, "_ENTRIES_PER_ROW", budget):
        return discretize(form, varying, entity_maps)


def check(form, varying, entity_maps=()):
    """Compare the values, the Jacobian's action and its transpose with DOLFINx's."""
    fields, steps = random_fields(varying), random_fields(varying, seed=1)
    residual = assemble(form, varying, fields, entity_maps)

    pinned, directions, terms = fix_quadrature(form), {}, []
    for name, x in varying.items():
        if isinstance(x, fem.Function):
            directions[f"d{name}"] = fem.Function(x.function_space)
            terms.append(ufl.derivative(pinned, x, directions[f"d{name}"]))
        else:
            steps[name] *= 0  # UFL cannot differentiate in a Constant; gradcheck covers those.
    values = fields | {f"d{name}": step for name, step in steps.items()}
    expected = assemble(sum(terms), varying | directions, values, entity_maps)
    point, step = tuple(fields.values()), tuple(steps.values())
    seed = torch.tensor(np.random.default_rng(2).uniform(0.5, 1, expected.shape))

    for budget in (0, 1000):  # With no sparse terms, and with all that are possible.
        evaluate = positional(discretized(form, varying, budget, entity_maps), varying)
        assert_close(evaluate(*point), residual)
        assert_close(torch.autograd.functional.jvp(evaluate, point, step)[1], expected)
        _, gradients = torch.autograd.functional.vjp(evaluate, point, seed)
        paired = sum((g * d).sum() for g, d in zip(gradients, step, strict=True))
        assert abs(paired - (seed.numpy() * expected).sum()) < 1e-10 * abs(expected).sum()


def check_assembler(forms, unknowns, inputs, entity_maps=()):
    """Compare the assembled residual and Jacobian with the batched ones."""
    varying = unknowns | inputs
    fields, steps = random_fields(varying, batch=1), random_fields(unknowns, batch=1, seed=1)
    blocks = [discretize(form, varying, entity_maps) for form in forms]
    stacked = positional(lambda x: torch.hstack([block(fields | x) for block in blocks]), unknowns)
    point, step = tuple(fields[name] for name in unknowns), tuple(steps.values())
    residual, action = torch.autograd.functional.jvp(stacked, point, step)

    assembler = Assembler(list(map(fix_quadrature, forms)), unknowns, inputs, None, entity_maps)
    assembler.set_inputs(samples(batches.select(fields, [0]))[0])
    state = np.hstack(point)[0]
    assert_close(residual[0], assembler.residual(state))
    assert_close(action[0], assembler.jacobian(state) @ np.hstack(step)[0])
