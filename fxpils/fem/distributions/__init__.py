"""Input distributions, each bound to the ``Function`` or ``Constant`` that it fills."""

from fxpils.fem.distributions.base import Distribution
from fxpils.fem.distributions.fields import BoundedField, GaussianField, LogNormalField, SineSeries
from fxpils.fem.distributions.given import Empirical, Sampled
from fxpils.fem.distributions.uniform import LogUniform, PerGroup, Uniform

__all__ = [
    "BoundedField",
    "Distribution",
    "Empirical",
    "GaussianField",
    "LogNormalField",
    "LogUniform",
    "PerGroup",
    "Sampled",
    "SineSeries",
    "Uniform",
]
