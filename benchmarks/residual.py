"""A batch of nonlinear residuals with their gradients, beside DOLFINx and TensorMesh.

All three compute r(u) and Jᵀr for each sample, on one thread, with the same mesh and quadrature
points. DOLFINx assembles two vectors a sample, always in float64, from kernels built with
``-O3 -march=native``, and never forms J. TensorMesh gets the dtype of fxpils, and the fastest of
its ways in a trial: the batch as a trailing axis, a loop, or a loop in its flat mode, which takes
scalar fields only. The differences are those of the gradients from DOLFINx's, for fxpils and then
TensorMesh. The minimal surface and Burgers' equation played no part in tuning fxpils.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import tyro
from torch import Tensor

from benchmarks.measure import print_table, side_by_side
from benchmarks.residual_forms import CASES, Case
from benchmarks.residual_peers import Run, dolfinx_loop, tensormesh_ways
from fxpils.core.residual import BatchedForm
from fxpils.core.spaces import Fields
from fxpils.forms.assembly import values_of
from fxpils.forms.compiler import discretize


def gradient(form: BatchedForm, fields: Fields) -> Tensor:
    u = fields["u"].detach().requires_grad_()
    residual = form(fields | {"u": u})
    return torch.autograd.grad(residual, u, residual.detach())[0]


def compare(case: Case, batch: int, repeats: int, compiled: bool) -> Iterator[dict[str, Any]]:
    """A row for each dtype."""
    torch.manual_seed(0)
    drawn = {name: 0.5 + torch.rand(batch, values_of(x).size) for name, x in case.varying.items()}
    form, loop = discretize(case.form, case.varying), dolfinx_loop(case, drawn)
    expected = loop()
    for dtype in torch.float32, torch.float64:
        fields = {name: values.to(dtype) for name, values in drawn.items()}
        ways = tensormesh_ways(case, fields, compiled)
        trial = side_by_side(ways, 1)
        way = min(trial, key=trial.__getitem__)
        runs: dict[str, Run] = {"ours": partial(gradient, form, fields), "TensorMesh": ways[way]}
        times = side_by_side(runs | {"DOLFINx": loop}, repeats)
        yield {
            "Unknowns": expected.shape[1],
            "dtype": str(dtype).removeprefix("torch."),
            "fxpils, ms": 1e3 * times["ours"],
            "DOLFINx, times as long": times["DOLFINx"] / times["ours"],
            "TensorMesh, times as long": times["TensorMesh"] / times["ours"],
            "TensorMesh's way": way,
            "Differences": [
                float((r() - expected).norm() / expected.norm()) for r in runs.values()
            ],
        }


def main(
    batch: int = 16, repeats: int = 11, cells: int | None = None, compiled: bool = False
) -> None:
    """Print the time that fxpils takes, and how many times as long each peer takes.

    Args:
        batch: The batch size.
        repeats: The number of timed evaluations.
        cells: The number of cells along each side, in place of each form's own.
        compiled: Whether TensorMesh may use torch.compile too, which takes minutes to build.
    """
    torch.set_num_threads(1)
    print_table(
        {"Form": name} | row
        for name, make in CASES.items()
        for row in compare(make(cells) if cells else make(), batch, repeats, compiled)
    )


if __name__ == "__main__":
    tyro.cli(main)
