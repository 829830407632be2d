"""A gmsh script, the parameters that it declares, and the process that runs it for each design."""

import codecs
import math
import pickle
import re
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fxpils.errors import InputError

# Statements that mesh or write files, which building the geometry alone must not repeat.
ACTIONS = rb"(?<![.\w])(?:Mesh\s+\w|Save\s|Print\s|(?:Refine|Optimize|Recombine)Mesh\b|SetOrder\b)"


class GmshFailure(InputError):
    """A design that gmsh cannot build, or whose geometry has other parts than the mesh's."""


@dataclass
class Script:
    """A ``.geo`` file as it was read.

    Attributes:
        handles: For each parameter that was asked for, the name under which gmsh takes it.
        values: Their values in the design that is meshed.
    """

    path: Path
    content: bytes
    handles: dict[str, str] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, parameters: Mapping[str, float] | None = None) -> Script:
        # Only a line feed ends a comment, and gmsh silently drops most of a last line without one.
        content = re.sub(rb"\r(?!\n)", b"\n", path.read_bytes().removeprefix(codecs.BOM_UTF8))
        script = cls(path.parent.resolve() / path.name, content.removesuffix(b"\n") + b"\n")
        if parameters is not None:
            values = _as_numbers(parameters)
            script.look_up(values)
            script.values |= values
        return script

    def look_up(self, names: Collection[str]) -> None:
        """Add those parameters, with their defaults, or refuse what is none."""
        if not (new := [name for name in names if name not in self.handles]):
            return
        with self.running() as ask:
            found = ask("handles", new)
            for name in new:
                if name not in found:
                    raise InputError(_not_declared(name, ask))
                self.handles[name] = found[name][0]
            # A default may be computed from other parameters.
            present = ask("variables", self.settings())
            self.values |= {name: present.get(name, found[name][1]) for name in new}

    def settings(self, changed: Mapping[str, float] = {}) -> dict[str, float]:
        """The meshed design by handles, with some values changed."""
        return {self.handles[name]: float(x) for name, x in {**self.values, **changed}.items()}

    @contextmanager
    def without(self, statements: bytes | None) -> Iterator[Path]:
        """A file that holds the script, less the statements that start with that pattern."""
        content = self.content
        if statements:  # Comments and strings match first, as group 1, and are passed over.
            pattern = rb"""(?s)(//[^\n]*|/\*.*?\*/|"[^"]*"|'[^']*')|""" + statements + rb"[^;]*;"
            content = re.sub(pattern, lambda m: m[1] or b"\n" * m[0].count(b"\n"), content)
        with TemporaryDirectory() as folder:
            is_same = self.path.exists() and self.path.read_bytes() == content
            yield self.path if is_same else _stand_in(self.path, content, folder)

    @contextmanager
    def running(self) -> Iterator[Callable[..., Any]]:
        """A function that calls a method of ``script_worker.Session``, given by its name."""
        with self.without(ACTIONS) as path, ExitStack() as stack:
            worker = Path(__file__).with_name("script_worker.py")
            command = [sys.executable, "-P", str(worker), str(path)]
            process: Any = None

            def ask(method: str, *arguments: Any) -> Any:
                nonlocal process
                if process is None or process.poll() is not None:
                    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
                    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere)
                    stack.enter_context(process)
                    stack.callback(process.kill)
                try:
                    pickle.dump((method, arguments), process.stdin)
                    process.stdin.flush()
                    result, failure = pickle.load(process.stdout)
                except EOFError, BrokenPipeError:
                    result, failure = None, f"gmsh ends with the status {process.wait()}"
                if failure is not None:
                    raise GmshFailure(failure.replace(str(path), str(self.path)))
                return result

            yield ask


def _as_numbers(parameters: Any) -> dict[str, float]:
    example = "such as {'radius': 0.012}"
    if not isinstance(parameters, Mapping):
        raise InputError(f"parameters must be a dictionary, {example}, not {parameters!r:.80}.")
    numbers = {}
    for name, value in parameters.items():
        is_one = hasattr(value, "item") and math.prod(value.shape) == 1  # An array or a tensor.
        number = value.item() if is_one else value
        if not isinstance(number, Real) or not math.isfinite(number):
            raise InputError(f"parameter {name!r} must be one finite number, not {value!r:.80}.")
        numbers[name] = float(number)
    return numbers


def _not_declared(name: str, ask: Callable[..., Any]) -> str:
    is_assigned, declared = name in ask("variables", {}), sorted(ask("handles", None))
    cause = (
        f"the script assigns to {name!r}, so a value given for it would have no effect"
        if is_assigned
        else f"the script has no parameter {name!r}"
    )
    listed = f"Its parameters are: {', '.join(declared)}" if declared else "It declares none"
    return (
        f"{cause}. {listed}. Declare one as `DefineConstant[{name} = 1];`, and do not assign to "
        "it elsewhere."
    )


def _stand_in(script: Path, content: bytes, folder: str) -> Path:
    """A changed copy of a script, among links to the files that it may include."""
    copy = Path(folder, *script.parts[1:])
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(content)
    for level in script.parents[: 1 + content.count(b"../")]:
        for neighbour in level.iterdir() if level.exists() else ():
            link = Path(folder, *neighbour.parts[1:])
            if not link.exists():
                link.symlink_to(neighbour)
    return copy
