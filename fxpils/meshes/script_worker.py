"""A program that runs a gmsh script again and again for other designs, and meshes none of them.

Like ``gmsh_worker``, it stands alone in a process of its own. It answers each pickled request on
its standard input by calling a method of ``Session``.
"""

import os
import pickle
import sys
from contextlib import suppress
from typing import Any

import gmsh
import numpy as np


class Session:
    """One script. A handle is the name that sets a variable: its own, or that of ONELAB's value."""

    def __init__(self, path: str) -> None:
        self._path = path

    def run(self, settings: dict[str, float]) -> None:
        if gmsh.isInitialized():
            gmsh.clear()
        else:
            gmsh.initialize(readConfigFiles=False)
            gmsh.option.setNumber("General.Terminal", 0)
        gmsh.parser.clear()
        gmsh.onelab.clear()
        for handle, value in settings.items():
            store = gmsh.onelab if handle.startswith("ONELAB:") else gmsh.parser
            store.setNumber(handle.removeprefix("ONELAB:"), [value])
        gmsh.merge(self._path)

    def variables(self, settings: dict[str, float]) -> dict[str, float]:
        """The script's numbers, as far as it runs."""
        with suppress(Exception):  # Meshing reports what is wrong with it.
            self.run(settings)
        values = {name: gmsh.parser.getNumber(name) for name in gmsh.parser.getNames()}
        return {name: float(value[0]) for name, value in values.items() if len(value) == 1}

    def handles(self, names: list[str] | None) -> dict[str, tuple[str, float]]:
        """The handle and default of those variables, or of all, that keep a value given to them."""
        defaults = self.variables({})
        published = {name: gmsh.onelab.getNumber(name) for name in gmsh.onelab.getNames()}
        found = {}
        for name in defaults.keys() & set(defaults if names is None else names):
            default, other = defaults[name], np.nextafter(defaults[name], np.inf)
            alike = [
                f"ONELAB:{key}" for key, value in published.items() if list(value) == [default]
            ]
            for handle in name, *alike:
                if self.variables({handle: other}).get(name) == other:
                    found[name] = handle, default
                    break
        return found


def main(path: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # OpenCASCADE prints.
    session = Session(path)
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        answer: tuple[Any, str | None]
        try:
            answer = getattr(session, method)(*arguments), None
        except Exception as error:  # gmsh raises nothing more specific
            answer = None, str(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
