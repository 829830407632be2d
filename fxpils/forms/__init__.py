"""From a UFL form to plain data that torch evaluates for a whole batch.

The ``compiler`` turns terms that are affine in the varying Functions (``splitting``) into matrices
that DOLFINx assembles. It expands the others (``integrand``) at quadrature points (``points``) into
a scalar ``graph``, whose derivatives (``adjoint``) make up the program of one of the ``terms``.
"""
