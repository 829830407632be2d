"""From a UFL form to plain data that torch evaluates for a whole batch.

Terms that are affine in the varying Functions (``splitting``) become matrices that DOLFINx
assembles. The others are expanded (``integrand``) at quadrature points (``points``) into a scalar
``graph``, whose derivatives (``adjoint``) make up the program of a ``term``. A smooth term of
low order is quicker with its tables and geometry in sparse matrices (``folding``).
"""

from fxpils.fem.forms.discretization import discretize
from fxpils.fem.forms.measures import fix_quadrature

__all__ = ["discretize", "fix_quadrature"]
