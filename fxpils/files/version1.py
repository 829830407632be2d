"""Upgrades the content of version 1 files to version 2.

This module is frozen: it imports nothing that can change, and later versions build on its result.
Version 1 named the Python class of each object, with the keys that version 2 has.
"""

from typing import Any

from fxpils.files.container import Entry, map_entries

KINDS = {
    "Anchors": "typical inputs",
    "BatchedForm": "form",
    "BlockDiagonal": "blocks",
    "Chain": "product",
    "Constraint": "dirichlet",
    "Cycle": "v-cycle",
    "Diagonal": "diagonal",
    "Direct": "inverse",
    "DiscreteProblem": "problem",
    "Gauge": "null space",
    "Gauged": "inverse with a null space",
    "GaussianSampler": "gaussian",
    "Layout": "field",
    "Level": "multigrid level",
    "MatrixTerm": "linear term",
    "Metric": "measure",
    "Nodes": "nodes",
    "Part": "part",
    "PointMap": "values at points",
    "Program": "operations",
    "QuadratureTerm": "integral by entities",
    "References": "test batch",
    "Rescaling": "diagonal model",
    "RowSampler": "rows",
    "Scale": "scale",
    "ScaledTerm": "scaled form",
    "Signature": "fields",
    "SineSampler": "sine series",
    "SparseMap": "matrix",
    "SparseTerm": "integral by matrices",
    "Table": "constant",
    "UniformSampler": "uniform",
}
# The keys that version 1 lacked. Null stands for "not known".
ADDED: dict[str, dict[str, Any]] = {
    "part": {"shape": None, "element": None, "is_complex": False},
    "nodes": {"submesh": None, "periodic": ()},
    "dirichlet": {"links": None, "expression": None},
    "fields": {
        "physics": None,
        "outputs": {},
        "motion": None,
        "moved_integrals": None,
        "starts": {},
        "changing": [],
    },
    "problem": {"histories": {}, "joint": []},
    "test batch": {"series": {}},
    "measure": {"energy": None},
}
# The numbers that its networks had in their code.
NETWORK_SETTINGS: dict[str, dict[str, Any]] = {
    "lattice": {
        "details": {
            "coarsest": 5,
            "gate_bounds": (-20, 4),
            "position_gain": 2,
            "harmonics": (1, 2, 4),
        },
        "modes": 0,
    },
    "gaot": {"patch": 2},
}


def _record(entry: Entry) -> Entry:
    kind = KINDS[entry.kind]
    return Entry(kind, ADDED.get(kind, {}) | entry.values)


def operator(content: dict[str, Any]) -> dict[str, Any]:
    content = map_entries(_record, content)
    if content["network"] is None:
        settings = {"title": content["settings"]["class"]}
    else:
        settings = content["settings"] | NETWORK_SETTINGS.get(content["network"], {})
    return content | {"settings": settings, "proportion": None, "limits": None}


def problem(content: Entry) -> dict[str, Any]:
    old = content.values
    renamed = {
        "problem": old["discrete"],
        "scales": old["stored_scales"],
        "linearised_at": old["frozen_at"],
    }
    kept = {key: old[key] for key in ("held_fixed", "metric", "tests", "test_samples")}
    responses = Entry(
        "states taken",
        {"inputs": {}, "states": {}, "solves": 4, "modes": {}}
        | {"has_few_numbers": False, "reduction": None},
    )
    return map_entries(_record, renamed | kept | old["design"].values) | {"responses": responses}


def checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    settings = dict(content["identity"])
    names = ("the size of each field", "feedback", "horizon", "the saved preconditioner")
    facts = {name: settings.pop(name) for name in names}
    facts["the network's size"] = settings.pop("the network").rpartition("(")[2].rstrip(")")
    for name, words in {
        "loss": "auto preconditioned euclidean weighted plain supervised",
        "preconditioner": "auto gamg hypre gmg lu none",
    }.items():
        # An object stood there as the name of its class, and PETSc's options as text.
        if settings[name].isidentifier() and settings[name] not in words.split():
            settings[name] = "your own"
    weights, recovery = content["state"]["weights"], content["state"]["recovery"]
    if "encoder.position" in weights:  # The default network, whose sizes may have been defaults.
        _, *shape, width = weights["encoder.position"].shape
        depth = sum(key.startswith("unet.after.") and key.endswith(".gate") for key in weights)
        sizes = {"shape": tuple(shape), "width": width, "depth": depth, "modes": 0}
        facts |= {f"the network's {name}": size for name, size in sizes.items()}
    # The default loss has another unit, so the losses so far tell nothing about a spike.
    counters = (*recovery["counters"][:2], float("inf"), [])
    added = {"recovery": recovery | {"counters": counters}}
    added |= {"skipped samples": 0, "drawn": {}, "held out": None, "failure": (None, 0)}
    return {
        "settings": settings,
        "facts": facts,
        "probes": {"problem": content["probes"]},
        "scales": None,
        "state": content["state"] | added,
    }
