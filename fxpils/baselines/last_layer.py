"""A preconditioner as the network's fixed last layer."""

from typing import Any

from fxpils.baselines.energy import require_one_matrix
from fxpils.core.problem import Stream
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.errors import InputError
from fxpils.inputs.scales import Scaling
from fxpils.losses.preconditioned import PreconditionedLoss
from fxpils.networks.network import Fielded, Network


class LastLayer(Network):
    """u = P network(f), to train by plain least squares. Prediction needs P too.

    Args:
        problem: A problem with one matrix.
        network: The network that predicts a right-hand side.
        preconditioner: As ``PreconditionedLoss`` takes it.
    """

    rate = 2e-2

    def __init__(self, problem: Fielded, network: Any, preconditioner: Any = "auto") -> None:
        if isinstance(problem, Signature):
            raise InputError(
                "A last-layer preconditioner belongs to one mesh. Train a new operator there."
            )
        require_one_matrix(problem, "A last-layer preconditioner")
        if problem.signature.view is not problem.signature:
            raise InputError("A last layer needs values at nodes. Use Lagrange elements.")
        super().__init__(problem, network=type(network).__name__)
        inputs = problem.discrete.many(Stream.SURVEY.generator())
        loss = PreconditionedLoss(problem, preconditioner, "euclidean")
        self.network, (self._inverse, _) = network, loss.metric.maps(inputs)
        ((self._name, layout),) = self.signature.unknowns.items()
        zero = next(iter(inputs.values())).new_zeros(1, layout.size)
        loads = problem.discrete.residual(*problem.checked({self._name: zero}, inputs))[self._name]
        self._load = float(loads.square().mean().sqrt())
        self._scaling = Scaling(layout, problem.scales)

    def forward(self, inputs: Fields) -> Fields:
        load = self.network(inputs)[self._name] * self._load
        load = self.signature.constraints[self._name].restrict(load)
        return {
            self._name: self._scaling.standardize(self._inverse(load) if self._inverse else load)
        }
