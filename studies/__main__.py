"""The command line of the studies."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import tyro

from fxpils import InputError
from fxpils.cli.failures import reported
from studies import comparisons, conditioning, sweeps
from studies.runner import Runner
from studies.sizes import QUICK, Sizes

STUDIES = {
    "main": comparisons.main_table,
    "conditioning": conditioning.conditioning,
    "blend": sweeps.blend,
    "samples": sweeps.samples,
    "resolution": sweeps.resolution,
    "schur": sweeps.schur,
    "backbone": comparisons.backbone,
}
Name = Literal["main", "conditioning", "blend", "samples", "resolution", "schur", "backbone", "all"]


def main(args: Sequence[str]) -> None:
    defaults = QUICK if "--quick" in args else Sizes()

    def run(
        study: Name,
        /,
        sizes: Annotated[Sizes, tyro.conf.OmitArgPrefixes] = defaults,
        out: Path = Path("runs/studies"),
        quick: bool = False,
    ) -> None:
        """Run a study, or go on with it. Processes that name the same folder share the work.

        Args:
            study: The study, which writes STUDY.md and STUDY.png.
            sizes: The sizes.
            out: The folder. Delete its cache after a change to the library.
            quick: Start from sizes that take seconds and show nothing but that the study runs.
        """
        _check(sizes)
        runner = Runner(sizes, out)
        for name in STUDIES if study == "all" else [study]:
            print(STUDIES[name](runner).write(out, name))

    with reported():
        tyro.cli(run, prog="python -m studies", args=args, config=(tyro.conf.FlagCreatePairsOff,))


def _check(sizes: Sizes) -> None:
    for name, value in dataclasses.asdict(sizes).items():
        if value == () or (type(value) in (int, float) and not value > 0):
            raise InputError(f"--{name.replace('_', '-')} is {value}. Give a positive value.")
    if unknown := set(sizes.problems) - comparisons.LOSSES.keys():
        raise InputError(f"There are no problems {unknown}. Use {list(comparisons.LOSSES)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
