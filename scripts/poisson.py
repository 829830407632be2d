"""The Poisson benchmark. Its weak form is in fxpils/problems/poisson.py."""

import fxpils as fx
from fxpils.problems.paper import extras
from fxpils.problems.poisson import poisson

if __name__ == "__main__":
    fx.main(poisson, **extras("poisson"))  # The extras serve the comparison with the paper.
