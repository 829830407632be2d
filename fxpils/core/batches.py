"""Small operations on batches of fields."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpils.core.maps import is_transformed
from fxpils.core.spaces import Fields, Layout
from fxpils.errors import InputError


def batch_size(fields: Fields) -> int:
    return next(iter(fields.values())).shape[0]


def select(fields: Fields, rows: Any) -> Fields:
    return {name: values[rows] for name, values in fields.items()}


def convert(fields: Fields, *target: Any) -> Fields:
    """Each field passed through ``Tensor.to(*target)``."""
    return {name: values.to(*target) for name, values in fields.items()}


def on_host(fields: Fields) -> Fields:
    """The fields as the finite-element solvers take them."""
    return {name: values.detach().to("cpu", torch.float64) for name, values in fields.items()}


def to_complex(fields: Fields, layouts: dict[str, Layout]) -> Fields:
    """The fields as users see them."""
    return {name: layouts[name].to_complex(values) for name, values in fields.items()}


def chunks(fields: Fields, size: int) -> Iterator[Fields]:
    for start in range(0, max(batch_size(fields), 1), size):
        yield select(fields, slice(start, start + size))


def concatenate(batches: Iterable[Fields]) -> Fields:
    listed = list(batches)
    return {name: torch.cat([batch[name] for batch in listed]) for name in listed[0]}


def median(fields: Fields) -> Fields:
    """One typical sample. Unlike the mean, it is central for a log-normal input too."""
    return {
        name: torch.from_numpy(np.median(values.numpy(), axis=0, keepdims=True))
        for name, values in fields.items()
    }


def check_names(given: Mapping[str, Any], expected: Mapping[str, Any], role: str) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"Pass the {role}s as a dictionary with the keys {list(expected)}.")
    if given.keys() != expected.keys():
        missing = [f"'{name}' is missing" for name in expected if name not in given]
        foreign = [f"there is no {role} '{name}'" for name in given if name not in expected]
        raise InputError(f"The {role}s are {list(expected)}, but {'; '.join(missing + foreign)}.")


def checked(given: Mapping[str, Any], layouts: dict[str, Layout], role: str) -> Fields:
    """``given`` as fields, refused by name unless it has one ``(batch, dofs)`` array a layout."""
    check_names(given, layouts, role)
    fields = {name: as_tensor(given[name], name) for name in layouts}
    for name, values in fields.items():
        if values.ndim != 2 or values.shape[1] != layouts[name].size:
            raise InputError(
                f"The {role} '{name}' has shape {tuple(values.shape)}; it should be "
                f"(batch, {layouts[name].size})."
            )
    return fields


def as_tensor(values: Any, name: str, allow_complex: bool = False) -> Tensor:
    """A tensor in single or double precision from a tensor, an array, a list or a number."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind == "c" and not array.imag.any():
            array = array.real  # In a complex build of DOLFINx, all data has a complex dtype.
        if array.dtype.kind not in ("biufc" if allow_complex else "biuf"):
            raise InputError(f"'{name}' holds {array.dtype} values; pass real numbers.")
        wide = np.complex128 if array.dtype.kind == "c" else np.float64
        dtype = array.dtype if array.dtype in (np.float32, np.complex64) else wide
        return torch.from_numpy(np.require(array, dtype, ["C", "W"]))
    if values.is_complex():
        if allow_complex:
            return values
        raise InputError(f"'{name}' holds complex values; pass real numbers.")
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def aligned(fields: Fields) -> Fields:
    """The fields in their widest dtype, on a GPU if any is, and with single rows repeated."""
    sizes = {name: len(values) for name, values in fields.items()}
    counts = set(sizes.values()) - {1}
    if len(counts) > 1:
        raise InputError(f"The fields differ in batch size: {sizes}. Give each as many rows.")
    wide = any(values.dtype == torch.float64 for values in fields.values())
    dtype, rows = torch.float64 if wide else torch.float32, max(counts, default=1)
    device = next((values.device for values in fields.values() if not values.is_cpu), None)
    return {name: values.to(device, dtype).expand(rows, -1) for name, values in fields.items()}


def check_finite(fields: Fields) -> None:
    if found := first_not_finite(fields):
        raise InputError(
            f"'{found[0]}' is NaN or infinite in sample {found[1]}; pass finite values."
        )


def first_not_finite(fields: Fields) -> tuple[str, int] | None:
    """The name and sample of the first value that is NaN or infinite."""

    def search(plain: Fields) -> tuple[str, int] | None:
        for name, values in plain.items():
            # The sum is quicker, and finite unless a value is not or it overflows.
            if not math.isfinite(values.detach().sum()):
                for sample in values.isfinite().all(dim=1).logical_not().nonzero()[:1]:
                    return name, int(sample)
        return None

    return inspect(search, fields)


def inspect[Result](function: Callable[[Fields], Result], fields: Fields) -> Result:
    """``function`` of the fields' values, which ``torch.func`` would otherwise hide.

    Under ``vmap`` it sees the samples of all mapped calls as one batch.
    """
    if not any(map(is_transformed, fields.values())):
        return function(fields)
    results = []
    _Inspect.apply(
        lambda *plain: results.append(function(dict(zip(fields, plain, strict=True)))),
        *(values.detach() for values in fields.values()),
    )
    return results[0]


class _Inspect(torch.autograd.Function):
    @staticmethod
    def forward(function: Callable[..., None], *fields: Tensor) -> Tensor:
        function(*fields)
        return torch.empty(0)

    @staticmethod
    def setup_context(*_: Any) -> None: ...

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], function: Callable[..., None], *fields: Tensor
    ) -> tuple[Tensor, None]:
        stacks = (
            x.expand(info.batch_size, -1, -1) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(fields, axes[1:], strict=True)
        )
        return _Inspect.apply(function, *(x.flatten(0, 1) for x in stacks)), None
