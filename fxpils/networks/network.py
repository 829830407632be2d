"""What the built-in networks have in common."""

import copy
import importlib
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fxpils.base import BaseProblem
from fxpils.core.cells import Nodes, transfer
from fxpils.core.maps import Table
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields, Part, nodes_of
from fxpils.core.subsets import Subset
from fxpils.errors import InputError
from fxpils.inputs.survey import Survey

# Each name's module under fxpils.networks, and its class.
NETWORKS = {
    "lattice": ("latticenet", "LatticeNet"),
    "stepper": ("stepper", "Stepper"),
    "fno": ("fno", "FNO"),
    "gaot": ("gaot", "GAOT"),
    "deeponet": ("deeponet", "DeepONet"),
}
DEFAULT = "lattice"

Fielded = BaseProblem | Signature
"""What a network is built for: a problem, or only its fields when the weights are known."""


class Network(nn.Module):
    """A map from standardized inputs to standardized unknowns, on the mesh of one problem.

    Its parameters do not depend on the mesh: ``type(self)(other, **self.settings)`` takes
    ``self.weights_on(own, other)`` on another one.

    Attributes:
        name: Its key in ``NETWORKS``, which files store.
        rate: The peak learning rate that suits it.
        signature: The problem's fields, as values at nodes.
        settings: The constructor's keywords, with every automatic choice filled in.
        automatic: The keywords that were chosen by a measurement.
        steps: The number of training steps that suits it, if that is not the usual one.
    """

    name: ClassVar[str]
    rate: ClassVar[float] = 1e-2

    def __init__(self, problem: Fielded, **settings: Any) -> None:
        super().__init__()
        self.signature = signature_of(problem).view
        self.settings = settings
        self.automatic: set[str] = set()
        self.steps: int | None = None
        self._order = order_of(self.signature)

    def adopt(self, earlier: dict[str, Any]) -> None:
        """Give up its automatic choices for those of a network whose weights it is to take."""

    def follow(self, survey: Survey) -> bool:
        """Renew what it took from another problem or mesh. False if it cannot learn this one."""
        return True

    def weights_on(self, old: Signature, new: Signature) -> dict[str, Tensor]:
        """Its ``state_dict`` for another mesh."""
        return self.state_dict()

    def on_subsets(self, signature: Signature, subsets: dict[str, Subset]) -> Network | None:
        """A view from and to those subsets of the fields, if it can work on them alone.

        It shares the weights, and so follows them. ``signature`` has the subsets' layouts.
        """
        return None

    def stacked_inputs(self, inputs: Fields) -> Tensor:
        """All inputs side by side, laid out with the batch innermost for sparse maps."""
        return torch.cat([inputs[name].T for name in self.signature.inputs]).T

    def unknowns(self, parts: list[Tensor]) -> Fields:
        """Fields from each stacked part's ``(nodes × components, batch)`` values."""
        values = torch.cat(parts)
        if self._order:
            values = values.index_select(0, self._order.like(values))
        return self.signature.unstack(values.T)


def order_of(signature: Signature) -> Table | None:
    """From the parts' values one after another to the stacked dofs, unless those agree."""
    dofs = np.concatenate([part.dofs.ravel() for part in signature.stacked_parts()])
    return None if (np.diff(dofs) == 1).all() else Table(np.argsort(dofs))


def transferred(mesh: Nodes, part: Part, values: np.ndarray, target: Part) -> np.ndarray:
    """``(count, nodes, components)`` values of a part's view, at the nodes of another mesh's."""
    if not (nodes := part.view.nodes):
        return values
    if element := part.element:
        values, nodes = part.to_polynomials(part.to_dofs(values)), element.polynomials
    columns = values.transpose(1, 0, 2).reshape(len(nodes.points), -1)
    moved = transfer(mesh, nodes, nodes_of(target)) @ columns
    return moved.reshape(len(moved), len(values), -1).transpose(1, 0, 2)


def sharing[Module: nn.Module](module: Module, **changed: Any) -> Module:
    """A module with other attributes or children, and the very same dictionaries of weights."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    for name, value in changed.items():
        setattr(twin, name, value)
    return twin


def signature_of(problem: object) -> Signature:
    signature = getattr(problem, "signature", problem)
    if not isinstance(signature, Signature):
        raise InputError(f"Expected an fx.Problem, but got a {type(problem).__name__}.")
    return signature


def network_class(name: str) -> type[Network]:
    if name not in NETWORKS:
        raise InputError(f"There is no network '{name}'. Use one of {list(NETWORKS)}.")
    module, attribute = NETWORKS[name]
    return getattr(importlib.import_module(f"fxpils.networks.{module}"), attribute)


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or size < 1:
            raise InputError(f"The network's {name} is {size}; give a whole number from 1 up.")
