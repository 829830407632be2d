"""The Allen–Cahn benchmark. Its weak form is in fxpils/problems/allen_cahn.py."""

import fxpils as fx
from fxpils.problems.allen_cahn import allen_cahn
from fxpils.problems.paper import extras

if __name__ == "__main__":
    fx.main(allen_cahn, **extras("allen-cahn"))  # The extras serve the comparison with the paper.
