"""The rules of who may import what, read from the source, imports inside functions included."""

import ast
import sys
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOLVERS = {"dolfinx", "ufl", "basix", "ffcx", "petsc4py", "mpi4py", "gmsh"}
EVERYWHERE = {"numpy", "scipy", "torch", *sys.stdlib_module_names}
PLUMBING = {"errors", "paths", "memory"}

# From the bottom up: what each layer may import besides itself, EVERYWHERE and PLUMBING.
LAYERS = {
    "errors": "",
    "paths": "",
    "memory": "psutil",
    "ranks": "mpi4py",
    "core": "dolfinx",
    "meshes": "ranks core h5py meshio " + " ".join(SOLVERS),
    "inputs": "core dolfinx",
    "solvers": "core inputs petsc4py",
    "forms": "core meshes inputs solvers " + " ".join(SOLVERS),
    "base": "core inputs solvers",
    "losses": "core inputs solvers base",
    "networks": "core inputs base",
    "files": "core inputs solvers networks h5py matplotlib",
    "prediction": "core inputs networks",
    "operator": "core inputs base networks files prediction",
    "saved": "ranks core inputs solvers base losses files operator",
    "problem": "core inputs solvers forms base operator saved dolfinx ufl",
    "training": "ranks core inputs base losses networks files prediction operator saved "
    "psutil rich filelock",
    "baselines": "core inputs base losses networks operator",
    "problems": "__init__ baselines dolfinx ufl mpi4py",
    "cli": "ranks core meshes networks files operator saved training baselines problems h5py tyro",
    "__init__": "ranks",
    "__main__": "cli",
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("fxpils/**/*.py")
}


@cache
def imports(module, lazy=True):
    """The modules that one imports; without ``lazy``, only those outside its functions."""
    found, nodes = set(), [ast.parse(MODULES[module].read_text(encoding="utf-8"))]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in MODULES else node.module for name in names}
        elif lazy or not isinstance(node, ast.FunctionDef | ast.If):  # If: for type checkers.
            nodes += ast.iter_child_nodes(node)
    return found


def layer(module):
    """Its layer, or the name of an outside library."""
    package, *inner = module.split(".")
    return [*inner, "__init__"][0] if package == "fxpils" else package


def loaded_by(module):
    """All layers and libraries that importing a module loads, its packages' included."""
    loaded, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) and name not in loaded:
            loaded.add(name)
            if name in MODULES:
                waiting += [name.rpartition(".")[0], *imports(name, lazy=False)]
    return set(map(layer, loaded))


@pytest.mark.parametrize("name", sorted(set(map(layer, MODULES))))
def test_a_layer_imports_only_what_it_may(name):
    allowed = {name, *LAYERS[name].split(), *EVERYWHERE, *PLUMBING}
    pairs = [(module, other) for module in MODULES for other in imports(module)]
    assert not [pair for pair in pairs if layer(pair[0]) == name and layer(pair[1]) not in allowed]


def test_the_rules_point_one_way():
    order = list(LAYERS)
    for index, name in enumerate(order):
        # The package's own module names the layers only as text, and loads them on first use.
        assert set(LAYERS[name].split()) & set(order[index:]) <= {"__init__"}


def test_the_benchmark_problems_use_public_names_only():
    used = {other for module in MODULES if layer(module) == "problems" for other in imports(module)}
    ours = {other for other in used if other in MODULES and layer(other) != "problems"}
    assert ours == {"fxpils", "fxpils.baselines"}


def test_the_solvers_load_only_where_they_are_needed():
    needing = {layer(module) for module in MODULES if loaded_by(module) & SOLVERS}
    assert needing == {"meshes", "solvers", "forms", "problem", "problems"}


def test_help_loads_nothing_slow():
    slow = {"torch", "numpy", "scipy", "h5py", "matplotlib", *SOLVERS}
    assert not loaded_by("fxpils.__main__") & slow
