"""An operator's own file, and its export as a program."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.errors import InputError
from fxpils.files.formats import OPERATOR
from fxpils.networks.network import NETWORKS, Network, network_class
from fxpils.paths import replacing

FILE_NAME = "operator.h5"


def locate(path: str | Path) -> Path:
    """The operator's file, given that or a run's folder."""
    return Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)


def read(path: str | Path) -> dict[str, Any]:
    return OPERATOR.read(locate(path))


def weights_of(model: nn.Module) -> dict[str, Any]:
    """Its ``state_dict``, less the constructor's arguments, which neuraloperator adds."""
    return {key: value for key, value in model.state_dict().items() if key != "_metadata"}


def write(path: str | Path, model: nn.Module, **rest: Any) -> None:
    content: dict[str, Any] = {"network": None, "settings": {"title": type(model).__name__}}
    # A subclass inherits the name of a built-in network, but computes something else.
    named = isinstance(model, Network) and getattr(model, "name", None) in NETWORKS
    if named and type(model) is network_class(str(model.name)):
        content = {"network": model.name, "settings": model.settings}
    OPERATOR.write(locate(path), content | {"weights": weights_of(model)} | rest)


def with_weights(
    kind: type[Network], signature: Signature, settings: dict[str, Any], weights: dict[str, Any]
) -> Network:
    """A network on that mesh, with a copy of the weights in their dtype and on their device."""
    with torch.random.fork_rng(devices=[]):  # The weights are replaced; leave the seed alone.
        network = kind(signature, **settings)
    network.to(next(w for w in weights.values() if w.is_floating_point()))
    network.load_state_dict(weights)
    return network


def restore_network(content: dict[str, Any], own: nn.Module | None, path: str | Path) -> nn.Module:
    """The network in a file's content: a new built-in one, or ``own`` with its weights filled."""
    name, settings, weights = content["network"], content["settings"], content["weights"]
    if name is None and own is None:
        raise InputError(
            f"'{path}' holds the weights of your own network, {settings['title']}. Pass an "
            "instance of it: fx.load(path, model=...)."
        )
    if name is not None and own is not None:
        raise InputError(f"'{path}' holds the built-in network '{name}'. Leave out model=.")
    try:
        if own is None:
            return with_weights(network_class(name), content["signature"], settings, weights)
        own.load_state_dict(weights)
        return own
    except (RuntimeError, TypeError) as error:
        remedy = "Pass the one it was trained with"
        if own is None:
            remedy = "Load it with the version of fxpils that 'fxpils inspect' shows"
        raise InputError(f"'{path}' holds another network's weights. {remedy}. ({error})") from None


class _Program(nn.Module):
    """A function as a module, which holds ``model`` so that the export finds its weights."""

    def __init__(self, model: nn.Module, predict: Callable[[Fields], Fields]) -> None:
        super().__init__()
        self.model, self.predict = model, predict

    def forward(self, inputs: Fields) -> Fields:
        return self.predict(inputs)


def export(
    path: str | Path, model: nn.Module, predict: Callable[[Fields], Fields], example: Fields
) -> None:
    """Write ``predict``, whose weights are those of ``model``, for any batch size."""
    batch = torch.export.Dim("batch", min=1)
    shapes = ({name: {0: batch} for name in example},)
    device = next(model.parameters(), torch.empty(0)).device
    try:  # A program keeps the device that it was traced on, which its users may not have.
        traced = _Program(model.cpu(), predict)
        program = torch.export.export(traced, (example,), dynamic_shapes=shapes)
    finally:
        model.to(device)
    archive = io.BytesIO()  # torch aborts the process if its own writer meets a full disk.
    torch.export.save(program, archive)
    with replacing(Path(path)) as temporary:
        temporary.write_bytes(archive.getbuffer())
