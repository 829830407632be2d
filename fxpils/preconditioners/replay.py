"""Takes PETSc out of a preconditioner."""

from fxpils.discrete.linear import LinearMap, SparseMap
from fxpils.discrete.maps import BlockDiagonal, Chain, Diagonal, Gauged
from fxpils.errors import InputError
from fxpils.preconditioners.portable import Cycle, Direct


def replay(linear_map: LinearMap, portable: bool = False) -> LinearMap:
    """The same map, with PETSc's multigrid cycles applied to a whole batch by torch.

    Args:
        linear_map: A preconditioner.
        portable: Whether the result has to be plain data, which can be saved. Factorisations
            then pass to SciPy and anything else is refused; otherwise both stay as they are.
    """
    match linear_map:
        case Chain(maps):
            return Chain([replay(step, portable) for step in maps])
        case BlockDiagonal(blocks):
            return BlockDiagonal([(dofs, replay(block, portable)) for dofs, block in blocks])
        case Gauged(inverse, gauge, amplifies):
            return Gauged(replay(inverse, portable), gauge, amplifies)
        case Diagonal() | SparseMap() | Cycle() | Direct():
            return linear_map

    from fxpils.preconditioners.extraction import PetscMap, extract  # Loads PETSc.

    if isinstance(linear_map, PetscMap):
        return extract(linear_map, portable)
    if portable:
        raise InputError(
            f"The preconditioner {type(linear_map).__name__} is Python code, which cannot be "
            "saved. Use preconditioner='auto', 'gamg', 'gmg' or 'lu'."
        )
    return linear_map
