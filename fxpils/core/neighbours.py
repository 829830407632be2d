"""SciPy's search for nearest points, made safe while training treats denormal numbers as zero."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from scipy import spatial


@contextmanager
def _with_denormals() -> Iterator[None]:
    was_flushing = math.ulp(0.0) == 0
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


class KDTree(spatial.KDTree):
    """SciPy splits points on an axis at the number after zero, and without it recurses for ever."""

    __init__ = _with_denormals()(spatial.KDTree.__init__)
    query = _with_denormals()(spatial.KDTree.query)
