"""The PETSc preconditioners that have a name, and a user's options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fxpils.errors import InputError


@dataclass(frozen=True)
class Method:
    """PETSc options under a name, with any that a nonsymmetric matrix needs besides."""

    name: str
    options: Mapping[str, Any]
    nonsymmetric: Mapping[str, Any] = field(default_factory=dict)
    strict: bool = False  # Whether an option that PETSc never reads is an error.

    @property
    def direct(self) -> bool:
        return self.options.get("pc_type") in ("lu", "cholesky")

    @property
    def geometric(self) -> bool:
        return self.options.get("pc_type") == "mg"


# GAMG's defaults coarsen too fast for second-order elements. On coarse levels the threshold has
# to fall, or their matrices outgrow the fine one.
GAMG = Method(
    "GAMG V-cycle",
    {
        "pc_type": "gamg",
        "pc_gamg_threshold": 0.05,
        "pc_gamg_threshold_scale": 0.3,
        "pc_gamg_aggressive_coarsening": 0,
    },
)
# Half the work: one smoothing step, damped for the upper four fifths of the spectrum.
LIGHT_GAMG = Method(
    "light GAMG V-cycle",
    {
        **GAMG.options,
        "mg_levels_ksp_max_it": 1,
        "mg_levels_ksp_chebyshev_esteig": "0,0.2,0,1.1",
    },
)
# A third less work, by coarsening twice as fast on the finest level.
SPARSE_GAMG = Method("sparse GAMG V-cycle", {**GAMG.options, "pc_gamg_aggressive_coarsening": 1})
HYPRE = Method(
    "BoomerAMG V-cycle",
    {"pc_type": "hypre", "pc_hypre_type": "boomeramg"},
    # Its transpose is exact only with plain Jacobi smoothing, which needs damping.
    {
        "pc_hypre_boomeramg_relax_type_all": "Jacobi",
        "pc_hypre_boomeramg_relax_weight_all": 0.7,
        "pc_hypre_boomeramg_no_CF": True,
    },
)
# Their default cycles need a map for each component, and petsc4py crashes on a list of those.
AUXILIARY = Method(
    "auxiliary-space cycle (AMS or ADS)",
    {f"pc_hypre_{kind}_cycle_type": 1 for kind in ("ams", "ads", "ads_ams")},
)
LU = Method(
    "LU factorisation",
    # The default workspace has too little room for a saddle point's delayed pivots.
    {"pc_type": "lu", "pc_factor_mat_solver_type": "mumps", "mat_mumps_icntl_14": 100},
)
GMG = Method(
    "geometric V(2,2) cycle",
    {
        "pc_type": "mg",
        "pc_mg_galerkin": "both",
        "mg_levels_ksp_type": "richardson",
        "mg_levels_ksp_max_it": 2,
        "mg_levels_pc_type": "jacobi",
    },
)
METHODS = {"gamg": GAMG, "gmg": GMG, "hypre": HYPRE, "lu": LU}


def select_method(choice: str | Mapping[str, Any]) -> Method:
    if isinstance(choice, Mapping):
        options = {str(name).lstrip("-"): value for name, value in choice.items()}
    elif isinstance(choice, str) and choice in METHODS:
        return METHODS[choice]
    elif isinstance(choice, str) and choice.lstrip().startswith("-"):
        options = _parse(choice)
    else:
        raise InputError(
            f"There is no preconditioner {choice!r}. Use one of {['auto', *METHODS, 'none']}, "
            "PETSc options such as '-pc_type gamg -mg_levels_ksp_max_it 3', or an fx.LinearMap."
        )
    if options.get("pc_type") == "mg":  # It gets its levels from the grid, as "gmg" does.
        options = {"pc_mg_galerkin": "both", **options}
    return Method(f"PETSc {options.get('pc_type', 'default')}", options, strict=True)


def _parse(text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    name = ""
    for word in text.split():
        if word.startswith("-") and word[1:2].isalpha():
            name = word[1:]
            options[name] = None
        elif name and options[name] is None:
            options[name] = word
        else:
            raise InputError(f"{word!r} in the PETSc options follows no option. Add its dash.")
    return options
