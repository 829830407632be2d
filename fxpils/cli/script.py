"""The command line of a training script."""

import dataclasses
import inspect
import itertools
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from fxpils.cli.failures import reported
from fxpils.errors import InputError
from fxpils.paths import has_hdf5_suffix
from fxpils.ranks import world
from fxpils.training.settings import Settings
from fxpils.training.stopping import TrainingWarning

RUNS = Path("runs")

has_run = False
"""Whether ``main`` was called, which tells ``fxpils train`` that a script trained itself."""


@dataclasses.dataclass(frozen=True)
class Flags(Settings):
    """How to train."""

    preset: str | None = None
    """Defaults for the other flags: paper, for a built-in problem. It takes days on a CPU."""
    model: str | None = None
    """A built-in network's name, in place of the one that suits, or a run to go on from."""


def main(
    make_problem: Callable[..., Any],
    args: Sequence[str] | None = None,
    *,
    name: str | None = None,
    equation: Any = None,
    presets: dict[str, dict[str, Any]] | None = None,
    report: Callable[..., dict[str, Any] | None] | None = None,
) -> Any:
    """Train ``make_problem(...)`` as the command line says, and return the operator.

    Args:
        make_problem: Its keywords become flags beside the shared ones, with the help in its
            docstring.
        args: The command line's words, in place of ``sys.argv``.
        name: The default folder's name under ``runs``, in place of that of the function's file.
        equation: The strong form, which the baselines among the losses need.
        presets: By name, defaults for the flags, and under ``networks`` each network's keywords.
        report: Takes the problem, the trained operator and the folder; returns further metrics.
    """
    global has_run
    has_run = True
    with reported():
        words = list(sys.argv[1:] if args is None else args)
        keywords, flags = _parse(make_problem, words)
        preset, networks = _preset(presets or {}, flags.preset)
        if preset:  # Of two equal flags, the later one counts.
            keywords, flags = _parse(make_problem, preset + words)
        problem = make_problem(**keywords)

        from fxpils import baselines
        from fxpils.training.run import train

        options = {f.name: getattr(flags, f.name) for f in dataclasses.fields(Settings)}
        stem = name or _file_stem(make_problem)
        # Even a rank with a folder of its own takes part, lest the others wait for it.
        usual = world().on_first(lambda: flags.out or _default_folder(stem, flags))
        options["out"] = flags.out or usual
        model, options["loss"] = baselines.select(
            flags.loss,
            problem,
            _model(flags.model),
            equation=equation,
            networks=networks,
            preconditioner=flags.preconditioner,
            seed=flags.seed,
        )
        with warnings.catch_warnings():
            if not flags.quiet:  # The summary has the verdict, but not a failed write.
                warnings.filterwarnings("ignore", "(?!Cannot write)", TrainingWarning)
            return train(problem, model, report=report, **options)


def _preset(presets: dict[str, dict[str, Any]], name: str | None) -> tuple[list[str], Any]:
    """Its flags, and its networks' keywords."""
    if name is None:
        return [], None
    if name not in presets:
        raise InputError(f"This problem has no preset '{name}'. Its presets are {[*presets]}.")
    values = dict(presets[name])
    networks = values.pop("networks", None)
    return [f"--{flag.replace('_', '-')}={value}" for flag, value in values.items()], networks


def _model(name: str | None) -> Any:
    """The operator of the run that ``--model`` names, or else that name of a network.

    A built-in network's name never means a folder, which may well be this run's own ``--out``.
    """
    from fxpils.files.operators import locate
    from fxpils.networks.network import NETWORKS
    from fxpils.operator import load

    if name is None or name in NETWORKS:
        return name
    is_path = has_hdf5_suffix(name) or Path(name).name != name or locate(name).exists()
    return load(name) if is_path else name


def _parse(make_problem: Callable[..., Any], args: Sequence[str]) -> tuple[dict, Flags]:
    """The keywords for ``make_problem``, and the shared flags."""
    own = inspect.signature(make_problem, eval_str=True)
    if clashes := sorted(own.parameters.keys() & {f.name for f in dataclasses.fields(Flags)}):
        raise InputError(f"The keywords {clashes} are flags of every script. Rename them.")

    def collect(**keywords: Any) -> dict:
        return keywords

    # With the function's signature, tyro offers its keywords but leaves calling it to us.
    vars(collect)["__signature__"], collect.__doc__ = own, inspect.getdoc(make_problem)
    collect.__annotations__ = {name: _flag_type(p) for name, p in own.parameters.items()}
    problem = Annotated[dict, tyro.conf.arg(name="problem", prefix_name=False, constructor=collect)]
    training = Annotated[Flags, tyro.conf.arg(name="training", prefix_name=False)]
    summary = (collect.__doc__ or "").split("\n\n")[0]
    return tyro.cli(
        tuple[problem, training],
        args=args,
        description=summary,
        console_outputs=not {"-h", "--help"}.isdisjoint(args) or world().rank == 0,
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.OmitArgPrefixes),
    )


def _flag_type(parameter: inspect.Parameter) -> Any:
    """Its annotation, or else its default's type. With neither, a flag is a number or text."""
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    if parameter.default is parameter.empty or parameter.default is None:
        return int | float | str | None
    return Any


def _file_stem(make_problem: Callable[..., Any]) -> str:
    function = getattr(make_problem, "func", make_problem)  # Of a partial.
    return Path(inspect.getfile(inspect.unwrap(function))).stem


def _default_folder(name: str, flags: Flags) -> Path:
    """``runs/NAME``, then ``runs/NAME-2`` and so on; to resume, the one written last."""
    earlier = [p for p in RUNS.glob("*") if re.fullmatch(rf"{re.escape(name)}(-\d+)?", p.name)]
    if flags.overwrite:
        return RUNS / name
    if flags.resume and earlier:
        return max(earlier, key=lambda path: path.stat().st_mtime_ns)
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(RUNS / name for name in names if not (RUNS / name).exists())
