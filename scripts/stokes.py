"""The Stokes benchmark. Its weak form is in fxpils/problems/stokes.py."""

import fxpils as fx
from fxpils.problems.paper import extras
from fxpils.problems.stokes import stokes

if __name__ == "__main__":
    fx.main(stokes, **extras("stokes"))  # The extras serve the comparison with the paper.
