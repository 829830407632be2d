"""How large the studies are."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    """The budget, which is the same for every method."""

    steps: int = 300
    """The number of steps of each run."""
    batch: int = 8
    """The number of samples in a step."""
    rates: tuple[float, ...] = (8e-3, 2e-2, 5e-2)
    """The peak rates that each method chooses from, with the first seed."""
    seeds: int = 3
    """The number of seeds in the main table."""
    sweep_seeds: int = 1
    """The number of seeds in the other studies."""
    validation_samples: int = 32
    """The number of samples that choose the rate."""
    test_samples: int = 64
    """The number of samples that measure the error."""
    training_samples: int = 1024
    """The size of the fixed training set."""
    trajectories: int = 64
    """The same for Allen–Cahn, in initial states."""
    poisson_nodes: int = 65
    """The nodes along a side for Poisson, 2^k + 1."""
    allen_cahn_nodes: int = 65
    """The same for Allen–Cahn."""
    stokes_size: float = 0.035
    """The element size for Stokes."""
    paper_networks: bool = False
    """Use networks of the paper's sizes in place of the small defaults."""
    grid_network: str = "fno"
    """The network for Poisson and Allen–Cahn."""
    stokes_network: str = "lattice"
    """That for Stokes. The paper's is gaot, which learns little in a few hundred steps."""
    problems: tuple[str, ...] = ("poisson", "allen-cahn", "stokes")
    """The problems in the main table."""
    set_sizes: tuple[int, ...] = (16, 64, 256, 1024)
    """The training sets to compare with fresh samples."""
    blends: tuple[float, ...] = (0.0, 0.01, 0.1, 0.5, 1.0)
    """The shares of the exact inverse in the blend."""
    schur_weights: tuple[float, ...] = (0.5, 4.0, 16.0, 32.0, 64.0, 256.0)
    """The weights of the pressure in the block norm."""
    resolutions: tuple[int, ...] = (33, 65, 129, 257)
    """The nodes along a side of the grids to evaluate on."""
    condition_nodes: tuple[int, ...] = (9, 17, 33, 65)
    """The nodes along a side of the grids whose condition numbers are measured."""
    condition_sizes: tuple[float, ...] = (0.1, 0.07, 0.05, 0.035)
    """The element sizes for those of Stokes."""


QUICK = Sizes(
    steps=3,
    batch=2,
    rates=(1e-2,),
    seeds=1,
    validation_samples=2,
    test_samples=2,
    training_samples=4,
    trajectories=2,
    poisson_nodes=9,
    allen_cahn_nodes=9,
    stokes_size=0.25,
    stokes_network="gaot",
    set_sizes=(4,),
    blends=(0.0, 0.5),
    schur_weights=(16.0,),
    resolutions=(9, 17),
    condition_nodes=(9, 17),
    condition_sizes=(0.25, 0.18),
)
