"""The schemas of operators and checkpoints.

To rename an attribute, keep its key: ``Record(..., key="attribute")``. Any other change to a
released schema needs a new version, and an upgrade from the last.
"""

from fxpils.discrete.constraints import Constraint, Gauge
from fxpils.discrete.fields import Layout, Nodes, Part
from fxpils.discrete.limits import Limits
from fxpils.discrete.linear import SparseMap, Table
from fxpils.discrete.physics import Physics
from fxpils.discrete.proportion import Proportion
from fxpils.discrete.scales import Scale
from fxpils.discrete.signature import Signature
from fxpils.files import version1
from fxpils.files.container import Format, Record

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
FIELDS = (
    Record(
        "fields", Signature, "mesh inputs unknowns support constraints features feedback physics"
    ),
    Record("fixed data", Physics, "form constants functions regions differentiated"),
    Record("field", Layout, "parts"),
    Record("part", Part, "name dofs nodes mass shape"),
    Record("nodes", Nodes, "points cells reference cell_type degree"),
    Record("dirichlet", Constraint, "fixed values sources gauge"),
    Record("null space", Gauge, "modes means"),
    Record("matrix", SparseMap, "matrix"),
    Record("constant", Table, "values"),
    SCALE,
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
