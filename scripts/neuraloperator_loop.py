"""Train neuraloperator's FNO with the preconditioned loss, in a plain PyTorch loop.

It needs ``pip install neuraloperator``.
"""

import numpy as np
import torch
import tyro
from neuralop.models import FNO

import fxpils as fx
from fxpils.problems.poisson import poisson


def main(nodes: int = 33, steps: int = 500) -> None:
    """Learn the Poisson equation on a grid with that many nodes along each side."""
    torch.manual_seed(0)
    problem = poisson(nodes, modes=4)
    loss = fx.PreconditionedLoss(problem)
    network = FNO(n_modes=(12, 12), hidden_channels=16, in_channels=1, out_channels=1)

    # DOLFINx numbers the nodes in its own order, and the FNO reads an image.
    x, y, _ = problem.unknowns["u"].function_space.tabulate_dof_coordinates().round(9).T
    to_image = torch.from_numpy(np.lexsort((y, x)))
    to_dofs = to_image.argsort()
    f_scale, u_scale = (float(problem.scales[name].scale[0]) for name in "fu")

    def predict(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        image = inputs["f"][:, to_image].view(-1, 1, nodes, nodes)
        return {"u": u_scale * network(image / f_scale).flatten(1)[:, to_dofs]}

    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for step in range(steps):
        inputs = problem.sample(8, seed=step)
        optimizer.zero_grad()
        loss(predict(inputs), inputs).backward()
        optimizer.step()
        schedule.step()

    inputs = problem.sample(32, seed=steps)
    with torch.no_grad():
        solution = problem.signature.impose(predict(inputs), inputs)
    error = problem.estimate_error(solution, inputs)["u"].mean()
    print(f"Relative L² error on unseen samples: {error:.2%}")


if __name__ == "__main__":
    tyro.cli(main)
