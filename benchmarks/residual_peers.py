"""The peers of ``benchmarks.residual``. Each gives a function that returns Jᵀr for a batch."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import ufl
from dolfinx import fem
from scipy.spatial import KDTree
from torch import Tensor

from benchmarks.residual_forms import Case
from fxpils.core.maps import SparseMap
from fxpils.core.spaces import Fields
from fxpils.forms.assembly import values_of
from fxpils.forms.points import components

Run = Callable[[], Tensor]

CELLS = {"quadrilateral": "quad", "tetrahedron": "tetra"}


def dolfinx_loop(case: Case, fields: Fields) -> Run:
    """Two vectors assembled for each sample, in the dtype of the case's Functions."""
    u = case.varying["u"]
    r, gradients = fem.Function(u.function_space), np.zeros(fields["u"].shape)
    adjoint = ufl.derivative(ufl.action(case.form, r), u, ufl.TestFunction(u.function_space))
    options = {"cffi_extra_compile_args": ["-O3", "-march=native"]}
    residual_form, adjoint_form = fem.form([case.form, adjoint], jit_options=options)
    samples = {name: values.double().numpy() for name, values in fields.items()}

    def run() -> Tensor:
        gradients[:] = 0
        for i, gradient in enumerate(gradients):
            for name, coefficient in case.varying.items():
                values_of(coefficient)[:] = samples[name][i]
            r.x.array[:] = 0
            fem.assemble_vector(r.x.array, residual_form)
            fem.assemble_vector(gradient, adjoint_form)
        return torch.from_numpy(gradients)

    return run


def tensormesh_ways(case: Case, fields: Fields, compiled: bool) -> dict[str, Run]:
    """Each way in which TensorMesh's ``NodeAssembler`` can evaluate the batch."""
    space, dtype = case.varying["u"].function_space, fields["u"].dtype
    parts = components(space)
    nodes = fem.functionspace(space.mesh, parts[0][0])
    count = nodes.dofmap.index_map.size_local
    shape = (len(parts),) if parts[1:] else ()
    embed = _embedding(parts, nodes) if space.ufl_element().is_mixed else None
    u_columns, k_columns = fields["u"].T.contiguous(), fields["k"].T.expand(count, -1).contiguous()

    def gradient(assemble: Callable[..., Tensor], u: Tensor, k: Tensor) -> Tensor:
        """For one sample, or with the samples along the last axis of ``u`` and ``k``."""
        u, batch = u.detach().requires_grad_(), u.shape[1:]
        values = embed(u.view(len(u), -1).T).T if embed else u
        values = values.reshape(count, *shape, *batch).movedim(-1, 1 if batch else -1)
        r = assemble(point_data={"u": values, "k": k}, batch_size=-1)
        r = r.view(count, -1, len(parts)).mT.flatten(0, 1)
        r = (embed(r.T, transpose=True).T if embed else r).reshape(u.shape)
        return torch.autograd.grad(r, u, r.detach())[0]

    def loop(assemble: Callable[..., Tensor]) -> Run:
        samples = list(zip(fields["u"], k_columns.T.contiguous(), strict=True))
        return lambda: torch.stack([gradient(assemble, u, k) for u, k in samples])

    mapped = _assembler(case, nodes, dtype, flat=False)
    ways = {"batched": lambda: gradient(mapped, u_columns, k_columns).T, "loop": loop(mapped)}
    if not shape:  # Its flat mode takes scalar fields only.
        ways["flat loop"] = loop(_assembler(case, nodes, dtype, flat=True).flat_mode())
        if compiled:
            ways["compiled loop"] = loop(_assembler(case, nodes, dtype, True).compile("default"))
    return ways


def _assembler(case: Case, nodes: fem.FunctionSpace, dtype: torch.dtype, flat: bool) -> Any:
    import tensormesh

    def integrand(v: Tensor, gradv: Tensor, *values: Tensor) -> Tensor:
        flux, source = case.terms(*values)
        if flat:  # The test functions then come all at once, along a further axis.
            flux, source = flux[:, :, None], None if source is None else source[:, :, None]
        total = (flux * gradv).sum(-1)
        total = total if source is None else total + source * v
        return total.flatten() if total.ndim == 2 else total

    # TensorMesh passes what the parameters' names ask for.
    names = ["v", "gradv", *inspect.signature(case.terms).parameters]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    vars(integrand)["__signature__"] = inspect.Signature(parameters)
    form: Any = type("Form", (tensormesh.NodeAssembler,), {"forward": staticmethod(integrand)})

    element, cell = nodes.element.basix_element, nodes.mesh.topology.cell_name()
    cell = CELLS.get(cell, cell) + (str(element.dim) if element.degree > 1 else "")
    reference = tensormesh.element_type2element(cell).get_basis(element.degree)
    cells = nodes.dofmap.list[:, KDTree(element.points).query(reference)[1]]
    points = nodes.tabulate_dof_coordinates()[:, : nodes.mesh.geometry.dim]
    return form.from_elements(
        torch.tensor(points), {cell: torch.tensor(cells).long()}, case.order, dtype=dtype
    )


def _embedding(parts: list[tuple[Any, np.ndarray]], nodes: fem.FunctionSpace) -> SparseMap:
    """From a mixed space to one vector on the nodes of its first and finest element.

    That is exact, and lets TensorMesh batch; its mixed assembler takes one sample at a time.
    """
    _, first = np.unique(nodes.dofmap.list, return_index=True)
    cell, local = np.divmod(first, nodes.dofmap.list.shape[1])
    entries = []
    for i, (element, dofs, *_) in enumerate(parts):
        weights = element.tabulate(0, nodes.element.basix_element.points)[0].round(12)[local]
        node, dof = weights.nonzero()
        entries.append((weights[node, dof], len(parts) * node + i, dofs[cell[node], dof]))
    weights, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return SparseMap(sp.csr_array((weights, (rows, columns))))
