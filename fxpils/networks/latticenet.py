"""The default network, for any mesh."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from fxpils.base import BaseProblem
from fxpils.core.lattice import covering
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields, Part
from fxpils.core.subsets import Subset
from fxpils.errors import InputError
from fxpils.inputs.survey import Survey
from fxpils.networks.coding import Decoder, Encoder, Readings
from fxpils.networks.modal import Combination, Digest
from fxpils.networks.network import (
    Fielded,
    Network,
    check_sizes,
    order_of,
    sharing,
    signature_of,
    transferred,
)
from fxpils.networks.sizing import (
    SIDES,
    USUAL,
    fades_with,
    measured_sizes,
    proportional_shape,
    sole_loads,
    standardized_survey,
)
from fxpils.networks.unet import Details, UNet


class LatticeNet(Network):
    """Inputs are averaged onto a lattice, a U-Net works there, and splines lead back to the mesh.

    Where a few response modes make up most of any solution, the network combines them, and the
    lattice adds the rest. Sizes that are left out follow from measurements on the problem.

    Args:
        problem: The problem.
        shape: The lattice's points along each axis, each 3, 4 or 5 times a power of two.
        width: The number of channels.
        depth: The number of blocks in a row, or 0 for modes alone.
        rank: The number of products that make up an unknown at a node.
        modes: The most response modes for each unknown.
        details: The fields of ``Details``, as a file gives them.
    """

    name = "lattice"
    rate = 2e-2

    def __init__(
        self,
        problem: Fielded,
        shape: Sequence[int] | None = None,
        width: int | None = None,
        depth: int | None = None,
        rank: int = 8,
        modes: int | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        signature, steps = signature_of(problem).view, None
        shape = None if shape is None else tuple(map(int, shape))
        given = {"shape": shape, "width": width, "depth": depth, "modes": modes}
        given = {name: size for name, size in given.items() if size is not None}
        sizes: dict[str, Any] = USUAL | {"shape": proportional_shape(signature)}
        _check(signature, sizes | {"modes": 1, "rank": rank} | given)
        if survey := problem.survey() if isinstance(problem, BaseProblem) else None:
            has_lattice = bool(shape or width or depth or modes is not None)
            sizes, steps = measured_sizes(survey, has_lattice)
            given |= {"modes": min(modes, sizes["modes"])} if modes else {}
        sizes, fixed = sizes | given, Details(**(details or {}))
        _check(signature, sizes)
        super().__init__(signature, **sizes, rank=rank, details=fixed._asdict())
        self.automatic, self.steps = sizes.keys() - given.keys(), None if given else steps
        self._build(**self.settings)
        if survey and sizes["modes"]:
            self._fit(survey)

    def adopt(self, earlier: dict[str, Any]) -> None:
        kept = self.settings | {name: earlier[name] for name in self.automatic & earlier.keys()}
        if kept != self.settings:
            self.settings, self.steps = kept, None
            self._modules.clear()
            self._build(**kept)

    def _build(
        self,
        shape: tuple[int, ...],
        width: int,
        depth: int,
        modes: int,
        rank: int,
        details: dict[str, Any],
    ) -> None:
        fixed = Details(**details)
        lattice, parts = covering(self.signature.mesh, shape), self.signature.stacked_parts()
        self._readings = readings = Readings(self.signature, lattice)
        self._has_lattice, self._has_modes = bool(depth), bool(modes)
        if depth:
            self.encoder, self.context = Encoder(readings, shape, width), None
            if count := readings.constants:
                layers = (nn.Linear(count, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
                self.context = nn.Sequential(*layers)
            self.unet = UNet(lattice, width, depth, self.context is not None, fixed)
            self.decoders = nn.ModuleList(
                Decoder(self.signature, part, lattice, width, rank, fixed.harmonics)
                for part in parts
            )
        if modes:
            channels = width if depth else 0
            self._factors = min(readings.constants, fixed.factors)
            self.digest = Digest(readings.averages, readings.constants, fixed)
            features = (fixed.digest_width + channels) * (1 + self._factors)
            self.combinations = nn.ModuleList(
                Combination(part, modes, features, channels, fixed.varying_modes) for part in parts
            )

    def _fit(self, survey: Survey) -> None:
        if (averages := self._readings(standardized_survey(survey))[0]) is not None:
            self.digest.fit(averages)
        for name in [n for n in sole_loads(survey) if fades_with(survey, n)][:1]:
            scale, slopes = survey.scales[name], self._among_constants(name)
            self.digest.load[0], self.digest.load[1:] = scale.offset[0], slopes * scale.scale[0]
            self.digest.load /= np.copysign(np.hypot(scale.offset, scale.scale), scale.offset)[0]
        for part, combination in self._combined():
            combination.fit(survey.responses.modes[part.name], survey.scales[part.name])

    def _combined(self) -> Iterator[tuple[Part, Any]]:
        combinations = self.combinations if self._has_modes else ()
        return zip(self.signature.stacked_parts(), combinations, strict=False)

    def _among_constants(self, name: str) -> Tensor:
        """Which of the constants that the network reads belong to an input."""
        layouts = self.signature.inputs.items()
        unit = {n: torch.full((1, layout.size), float(n == name)) for n, layout in layouts}
        return cast(Tensor, self._readings(self.stacked_inputs(unit))[1])[0]

    def follow(self, survey: Survey) -> bool:
        if not (self._has_modes and survey.responses.states):
            return True
        sizes, _ = measured_sizes(survey, self._has_lattice)
        slopes = self.digest.load[1:].cpu()
        keeps_load = not slopes.any() or any(
            (self._among_constants(name) * slopes).any() for name in sole_loads(survey)
        )
        if not (keeps_load and sizes["modes"] and bool(sizes["depth"]) == self._has_lattice):
            return False
        for part, combination in self._combined():
            combination.realign(survey.responses.modes[part.name])
        return True

    def weights_on(self, old: Signature, new: Signature) -> dict[str, Tensor]:
        """The modes are interpolated."""
        weights, pairs = (
            self.state_dict(),
            zip(old.stacked_parts(), new.stacked_parts(), strict=True),
        )
        for index, ((_, combination), (part, target)) in enumerate(
            zip(self._combined(), pairs, strict=False)
        ):
            values = combination.shapes.permute(2, 0, 1).double().numpy(force=True)
            shapes = torch.from_numpy(transferred(old.mesh, part, values, target)).permute(1, 2, 0)
            weights[f"combinations.{index}.shapes"] = shapes.to(combination.shapes).contiguous()
        return weights

    def on_subsets(self, signature: Signature, subsets: dict[str, Subset]) -> Network | None:
        if type(self).forward is not LatticeNet.forward:  # A subclass may mix the nodes.
            return None
        names, view = list(self.signature.inputs), signature.view
        starts = np.cumsum([0, *(self.signature.inputs[name].size for name in names)])
        columns = np.concatenate([starts[i] + subsets[n].values for i, n in enumerate(names)])
        nodes = [chosen for name in view.unknowns for chosen in subsets[name].nodes.values()]
        readings = self._readings.on_columns(columns)
        small = sharing(self, signature=view, _order=order_of(view), _readings=readings)
        if self._has_lattice:
            pairs = zip(cast(Any, self.decoders), nodes, strict=True)
            small.decoders = nn.ModuleList(decoder.at(n, columns) for decoder, n in pairs)
        if self._has_modes:
            pairs = zip(cast(Any, self.combinations), nodes, strict=True)
            small.combinations = nn.ModuleList(combination.at(n) for combination, n in pairs)
        return small

    def _with_products(self, features: Tensor, constants: Tensor | None) -> Tensor:
        """A response is often linear in a few constants, with factors that depend on the rest."""
        if not self._factors or constants is None:
            return features
        products = features[:, None] * constants[:, : self._factors, None]
        return torch.cat([features, products.flatten(1)], dim=1)

    def forward(self, inputs: Fields) -> Fields:
        stacked = self.stacked_inputs(inputs)
        averages, constants = self._readings(stacked)
        if not self._has_lattice:
            digest, load = self.digest(averages, constants)
            features = self._with_products(digest, constants)
            return self.unknowns([combination(features, load) for combination in self.combinations])
        axes = [1] * len(self.settings["shape"])
        spread = None if constants is None else constants.unflatten(1, (*axes, -1))
        context = self.context(spread) if self.context else None
        channels = self.unet(self.encoder(averages, spread), context)
        channels = channels.flatten(1, -2).transpose(0, 1).contiguous()
        values = [decoder(channels, stacked) for decoder in self.decoders]
        if self._has_modes:
            digest, load = self.digest(averages, constants)
            features = self._with_products(torch.cat([digest, channels.mean(0)], dim=1), constants)
            for index, (_, combination) in enumerate(self._combined()):
                lattice = channels, self.decoders[index].spline, values[index]
                values[index] = combination(features, load, lattice)
        return self.unknowns(values)


def _check(signature: Signature, sizes: dict[str, Any]) -> None:
    shape = sizes["shape"]
    if len(shape) != signature.mesh.points.shape[1] or not np.isin(shape, SIDES).all():
        raise InputError(
            f"The lattice's shape is {shape}. Give one size for each axis of the mesh, from "
            f"{', '.join(map(str, SIDES[:12]))}, ..."
        )
    # Either the modes or the lattice may be left out.
    optional = ("shape", "modes" if sizes["modes"] == 0 else "depth" if sizes["depth"] == 0 else "")
    check_sizes(**{name: size for name, size in sizes.items() if name not in optional})
