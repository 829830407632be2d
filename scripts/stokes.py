"""The Stokes benchmark; its weak form is in fxpils/problems/stokes.py."""

import fxpils as fx
from fxpils.problems.stokes import stokes

if __name__ == "__main__":
    fx.main(stokes)
