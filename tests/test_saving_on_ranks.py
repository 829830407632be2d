"""``Problem.save`` under ``mpirun``, which runs this file as its script."""

import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import fxpils as fx
from fxpils.ranks import world


def job(folder):
    ranks, problem = world(), tiny.diffusion()

    def save(name, count=2, **options):
        problem.save(folder / name, test_samples=count, **options)
        assert fx.load_problem(folder / name).test_samples == count

    if ranks.rank:
        save(f"only {ranks.rank}.h5")
    assert ranks.collect(ranks.rank) == [0, 1]
    save("all.h5")
    for rank in 0, 1:  # The second comes when the file is there already.
        ranks.collect(None)
        if ranks.rank == rank:
            save("in turn.h5")
    with pytest.raises(fx.InputError, match="exists"):
        save("all.h5", 3)
    with pytest.raises(fx.InputError, match="exists"):
        tiny.diffusion(nonlinear=True).save(folder / "all.h5", test_samples=2)
    ranks.collect(None)
    save("all.h5", 3, overwrite=True)
    assert ranks.collect(ranks.rank) == [0, 1]


def test_any_rank_or_all_may_save(tmp_path):
    subprocess.run(
        ["mpirun", "-n", "2", sys.executable, __file__, tmp_path], check=True, timeout=300
    )
    assert {path.name for path in tmp_path.iterdir()} == {"only 1.h5", "all.h5", "in turn.h5"}


if __name__ == "__main__":
    job(Path(sys.argv[1]))
