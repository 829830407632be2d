"""The schemas of operators, checkpoints and saved problems.

To rename an attribute, keep its key: ``Record(..., key="attribute")``. Any other change to a
released schema needs a new version, and an upgrade from the last.
"""

from fxpils.core.cells import Nodes
from fxpils.core.constraints import Constraint, Gauge, Gauged
from fxpils.core.designs import LowRankTerm, PolynomialTerm
from fxpils.core.histories import Knots, Timing
from fxpils.core.location import Locator
from fxpils.core.maps import BlockDiagonal, Chain, Diagonal, SparseMap, Table
from fxpils.core.outputs import MovedIntegrals, Output
from fxpils.core.problem import DiscreteProblem, References
from fxpils.core.program import PointMap, Program
from fxpils.core.residual import (
    BatchedForm,
    MappedTerm,
    MatrixTerm,
    QuadratureTerm,
    ScaledTerm,
    SparseTerm,
)
from fxpils.core.samplers import FixedSampler, MappedSampler, RowSampler
from fxpils.core.sensors import SensorTerm
from fxpils.core.signature import Physics, Signature
from fxpils.core.spaces import Element, Layout, Part
from fxpils.files import version1
from fxpils.files.container import Format, Record
from fxpils.inputs.distribution import PairSampler
from fxpils.inputs.fields import GaussianSampler, SineSampler
from fxpils.inputs.limits import Limits
from fxpils.inputs.proportion import Proportion
from fxpils.inputs.reduction import Reduction, Span
from fxpils.inputs.scales import Scale
from fxpils.inputs.survey import Modes, Responses
from fxpils.inputs.uniform import UniformSampler
from fxpils.solvers.adaptation import Anchors, Rescaling
from fxpils.solvers.cycles import Cycle, Direct, Level
from fxpils.solvers.metric import Energy, Metric

SCALE = Record("scale", Scale, "offset scale logarithmic low high")
OPERATOR_STATE = (
    Record("loads", Proportion, "loads odd magnitudes means"),
    Record(
        "allowed inputs",
        Limits,
        "low high spread deviation roughness noise spacing groups horizon visited",
    ),
)
"""With ``SCALE``, the records in ``Operator.state``."""
_INTEGRAL = "names program derivatives supports size"
FORMS = (
    Record("form", BatchedForm, "vector terms"),
    Record("linear term", MatrixTerm, "name map"),
    Record("scaled form", ScaledTerm, "factor form"),
    Record("mapped form", MappedTerm, "map form"),
    Record("polynomial", PolynomialTerm, "names knots scales powers shapes"),
    Record("term of low rank", LowRankTerm, "name dofs weights shapes"),
    Record("integral by entities", QuadratureTerm, f"{_INTEGRAL} entities rows"),
    Record("integral by matrices", SparseTerm, f"{_INTEGRAL} maps"),
    Record("operations", Program, "inputs constants operations operands"),
    Record("values at points", PointMap, "map entities"),
)
FIELDS = (
    Record(
        "fields",
        Signature,
        "mesh inputs unknowns support constraints features feedback physics "
        "outputs motion moved_integrals starts changing",
    ),
    Record("fixed data", Physics, "form constants functions regions differentiated"),
    Record("field", Layout, "parts"),
    Record("part", Part, "name dofs nodes mass shape element is_complex"),
    Record(
        "element",
        Element,
        "nodes volumes to_values to_dofs polynomials to_polynomials derivative seminorm mapping",
    ),
    Record("nodes", Nodes, "points cells reference cell_type degree submesh periodic"),
    Record("dirichlet", Constraint, "fixed values sources gauge links expression"),
    Record("null space", Gauge, "modes means"),
    Record("matrix", SparseMap, "matrix"),
    Record("constant", Table, "values"),
    Record("output", Output, "layout form"),
    Record("fixed sensors", SensorTerm, "locator lattice polynomials expression may_be_outside"),
    Record("cells near points", Locator, "mesh dofs bounds points candidates trials slack nearest"),
    Record("integrals on a moving mesh", MovedIntegrals, "squares derivatives volumes"),
    SCALE,
    *FORMS,
)

OPERATOR = Format("fxpils operator", 2, FIELDS + OPERATOR_STATE, {1: version1.operator})
"""``network`` (a built-in one's name, or null), its ``settings`` and ``weights``, the
``signature``, each part's ``scales``, the ``proportion`` and each input part's
``limits`` (either may be null), and the ``metrics``."""

CHECKPOINT = Format("fxpils checkpoint", 2, (SCALE, *OPERATOR_STATE), {1: version1.checkpoint})
"""``settings`` that decide the steps; ``facts`` about the problem, network and loss, of which
those that a file lacks go unchecked; ``probes`` of the problem, at states of the ``scales`` that
the weights belong to (null if not known); the operator's ``proportion`` and ``limits`` (absent
from an upgraded file); and the ``state``: ``weights``, the optimiser's
``moments``, the ``recovery``'s copy of both and its counters, the ``roll-outs`` under way, the
``refreshes`` to come, where the loss was ``linearized at``, the ``losses``, ``seconds`` and
``skipped samples`` so far, the keys of the values ``drawn`` from users' functions, the checksums
of the rows ``held out`` (null if not known), and a test's ``failure`` with its step."""

SAMPLERS = (
    Record("gaussian", GaussianSampler, "factors components to_dofs offset scale uniform log"),
    Record("sine series", SineSampler, "weights points dofs offset"),
    Record("uniform", UniformSampler, "low high index log fixed"),
    Record("fixed values", FixedSampler, "values"),
    Record("rows", RowSampler, "rows"),
    Record("mapped samples", MappedSampler, "source map"),
    Record("complex samples", PairSampler, "real imaginary"),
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
        Record("problem", DiscreteProblem, "signature forms samplers horizon histories joint"),
        Record("timing", Timing, "kinds changes start"),
        Record("histories", Knots, "times levels values passage"),
        Record("states taken", Responses, "inputs states solves modes has_few_numbers reduction"),
        Record(
            "step on modes",
            Reduction,
            "spans carried is_linear step shift centre whitening remainder projection tests norm "
            "swept",
        ),
        Record("span", Span, "origin shapes duals"),
        Record("modes", Modes, "shapes mean size reach missed remainder"),
        Record("test batch", References, "inputs states failures series"),
        *(*FIELDS, *SAMPLERS, *PRECONDITIONERS),
    ),
    {1: version1.problem},
)
"""The ``problem``, its ``scales``, its ``responses`` and what it has ``held_fixed``; the
``preconditioner``, ``norm`` and ``schur_weight`` that its ``metric`` was built with, and where
that was ``linearised_at``; the solved ``tests`` and the number of ``test_samples``."""
