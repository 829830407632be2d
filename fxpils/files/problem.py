"""The schema of a saved problem. The rules in ``formats`` hold here too."""

from fxpils.discrete.form import BatchedForm, MatrixTerm, ScaledTerm
from fxpils.discrete.maps import BlockDiagonal, Chain, Diagonal, Gauged
from fxpils.discrete.problem import DiscreteProblem
from fxpils.discrete.program import PointMap, Program
from fxpils.discrete.quadrature import QuadratureTerm
from fxpils.discrete.references import References
from fxpils.discrete.responses import Modes, Responses
from fxpils.discrete.samplers import GaussianSampler, RowSampler, SineSampler, UniformSampler
from fxpils.discrete.sparse import SparseTerm
from fxpils.files import version1
from fxpils.files.container import Format, Record
from fxpils.files.formats import FIELDS
from fxpils.preconditioners.anchors import Anchors
from fxpils.preconditioners.metric import Energy, Metric
from fxpils.preconditioners.portable import Cycle, Direct, Level
from fxpils.preconditioners.rescaling import Rescaling

SAMPLERS = (
    Record("gaussian", GaussianSampler, "factors components to_dofs offset scale uniform log"),
    Record("sine series", SineSampler, "weights points dofs offset"),
    Record("uniform", UniformSampler, "low high index log fixed"),
    Record("rows", RowSampler, "rows"),
)
_INTEGRAL = "names program derivatives supports size"
FORMS = (
    Record("form", BatchedForm, "vector terms"),
    Record("linear term", MatrixTerm, "name map"),
    Record("scaled form", ScaledTerm, "factor form"),
    Record("integral by entities", QuadratureTerm, f"{_INTEGRAL} entities rows"),
    Record("integral by matrices", SparseTerm, f"{_INTEGRAL} maps"),
    Record("operations", Program, "inputs constants operations operands"),
    Record("values at points", PointMap, "map entities"),
)
PRECONDITIONERS = (
    Record(
        "measure",
        Metric,
        "preconditioners error_norm description contraction anchors rescaling energy",
    ),
    Record("potential", Energy, "rows diagonal"),
    Record("typical inputs", Anchors, "probes logarithmic centres"),
    Record("diagonal model", Rescaling, "terms logarithmic"),
    Record("v-cycle", Cycle, "levels coarse"),
    Record("multigrid level", Level, "matrix inverse_diagonal coefficients prolongation"),
    Record("inverse", Direct, "matrix"),
    Record("blocks", BlockDiagonal, "blocks"),
    Record("product", Chain, "maps"),
    Record("diagonal", Diagonal, "entries"),
    Record("inverse with a null space", Gauged, "inverse gauge amplifies"),
)
PROBLEM = Format(
    "fxpils problem",
    2,
    (
        Record("problem", DiscreteProblem, "signature forms samplers horizon"),
        Record("states taken", Responses, "inputs states solves modes has_few_numbers"),
        Record("modes", Modes, "shapes mean size reach missed remainder"),
        Record("test batch", References, "inputs states failures"),
        *(*FIELDS, *SAMPLERS, *FORMS, *PRECONDITIONERS),
    ),
    {1: version1.problem},
)
"""The ``problem``, its ``scales``, its ``responses`` and what it has ``held_fixed``; the
``preconditioner``, ``norm`` and ``schur_weight`` that its ``metric`` was built with, and where
that was ``linearised_at``; the solved ``tests`` and the number of ``test_samples``."""
