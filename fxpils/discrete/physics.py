"""What a problem holds fixed, in terms that any mesh of its domain shares."""

from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Physics:
    """The form and its data.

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
