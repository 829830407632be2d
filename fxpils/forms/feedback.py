"""The ``feedback`` of a problem, and the inputs that only a time step has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import ufl
from dolfinx import fem

from fxpils.core.outputs import Output
from fxpils.core.samplers import FixedSampler, Sampler
from fxpils.core.signature import Signature
from fxpils.errors import InputError
from fxpils.forms.assembly import Coefficient
from fxpils.inputs.distribution import Distribution
from fxpils.inputs.transient import History, Present, Same


def distributions(inputs: Any, feedback: Any) -> Any:
    """``inputs`` with a distribution for each bare state."""
    if not isinstance(feedback, Mapping):
        raise InputError("Give feedback by name, as in feedback={'u_old': 'u'}.")
    if not isinstance(inputs, Mapping):
        return inputs
    found = {}
    for name, given in inputs.items():
        is_bare = isinstance(given, fem.Function | fem.Constant)
        if (is_bare or isinstance(given, Same)) and name not in feedback:
            raise InputError(
                f"The input {name!r} is not a named distribution, and is not fed back. Give it "
                "one, such as fx.Uniform, or a source in feedback=."
            )
        if isinstance(given, History) and (not feedback or name in feedback):
            raise InputError(
                f"'{name}' has a History, which is for an input of a time step that is not itself "
                "fed back. Give it a plain distribution, or pass feedback= for the state."
            )
        found[name] = Present(given) if is_bare else given
    return found


def sources(
    feedback: Mapping[str, Any],
    unknowns: dict[str, fem.Function],
    inputs: dict[str, Coefficient],
    outputs: Any,
) -> tuple[dict[str, str], Any]:
    """The name of each state's source, and the outputs with those that expressions become."""
    if not feedback or not isinstance(outputs or {}, Mapping):
        return dict.fromkeys(feedback, ""), outputs  # Compiling the outputs refuses them.
    named, outputs, fields = {}, dict(outputs or {}), unknowns | inputs
    for name, source in feedback.items():
        is_name = isinstance(source, str)
        if name not in inputs or (is_name and source not in fields | outputs):
            raise InputError(
                f"feedback maps '{name}' to '{source}', but it should map one of the inputs "
                f"{list(inputs)} to a UFL expression, or to one of {list(fields | outputs)}."
            )
        if not is_name:
            same = [n for n, f in fields.items() if f is source and is_alike(f, inputs[name])]
            if not same and f"next_{name}" in fields | outputs:
                raise InputError(f"'next_{name}' names the update of '{name}'. Rename the other.")
            outputs |= {} if same else {f"next_{name}": source}
            source = same[0] if same else f"next_{name}"
        if source in fields and not is_alike(fields[source], inputs[name]):
            raise _other_space(source, name)
        if source not in fields:
            outputs[source] = _in_space_of(inputs[name], outputs[source], source, name)
        named[name] = source
    return named, outputs


def is_alike(a: Coefficient, b: Coefficient) -> bool:
    """Whether the dofs of one mean the same as those of the other."""
    if isinstance(a, fem.Constant) or isinstance(b, fem.Constant):
        return type(a) is type(b) and a.ufl_shape == b.ufl_shape
    return _is_same_space(a.function_space, b.function_space)


def _is_same_space(V: fem.FunctionSpace, W: fem.FunctionSpace) -> bool:
    return V.ufl_element() == W.ufl_element() and np.array_equal(V.dofmap.list, W.dofmap.list)


def _in_space_of(state: Coefficient, output: Any, source: str, name: str) -> Any:
    if isinstance(state, fem.Constant):
        return output
    match output:
        case ufl.core.expr.Expr() | fem.Expression():
            return output, state.function_space
        case [_, fem.FunctionSpace() as space] if _is_same_space(space, state.function_space):
            return output
    raise _other_space(source, name)


def _other_space(source: str, name: str) -> InputError:
    return InputError(f"'{source}' feeds back into '{name}': put both in the same space.")


def originals(inputs: Mapping[str, Distribution]) -> dict[str, str]:
    """For each ``Same``, the input that is really drawn."""
    found = {}
    for name, given in inputs.items():
        chain = [name]
        while isinstance(link := inputs[chain[-1]], Same):
            if link.other not in inputs or link.other in chain:
                raise InputError(
                    f"'{name}' is to start as '{link.other}', which is no input with values of its "
                    f"own. Name one of {[n for n, d in inputs.items() if not isinstance(d, Same)]}."
                )
            chain.append(link.other)
        if chain[1:]:
            if not is_alike(given.target, inputs[chain[-1]].target):
                raise InputError(f"'{name}' starts as '{chain[-1]}': put both in the same space.")
            found[name] = chain[-1]
    return found


def starts(samplers: dict[str, Sampler], copies: dict[str, str]) -> dict[str, np.ndarray | str]:
    """As ``Signature`` has them."""
    return {n: s.values for n, s in samplers.items() if isinstance(s, FixedSampler)} | copies


def passed_on(feedback: dict[str, str], outputs: dict[str, Output]) -> set[str]:
    """The names that have a use even if the form does not read them."""
    used = set(feedback.values())
    for name, output in outputs.items():
        used |= {read for read in output.form.supports if read in feedback or name in used}
    return used


def check_sources(signature: Signature) -> None:
    """Refuse what shows only once the outputs are compiled."""
    layouts = signature.inputs | signature.results
    copies = [(name, start) for name, start in signature.starts.items() if isinstance(start, str)]
    for name, source in [*signature.feedback.items(), *copies]:
        state, given = layouts[name], layouts[source]
        if given.is_complex != state.is_complex and source not in signature.outputs:
            name, source = (name, source) if given.is_complex else (source, name)
        if layouts[source].is_complex and not layouts[name].is_complex:
            raise InputError(
                f"'{source}' has complex scalars, but '{name}' is real. Create it with "
                "dtype=np.complex128."
            )
        if state.real.size != given.real.size or len(state.parts[0].dofs) != len(
            given.parts[0].dofs
        ):
            raise InputError(
                f"'{source}' feeds back into the Constant '{name}', but has {given.real.size} "
                f"values for its {state.real.size}. Give an expression in Constants or a "
                "functional, or make the state a Function."
            )
