"""The benchmarks of sizes and of calls, on tiny meshes."""

import pytest

from benchmarks import calls, sized, width


@pytest.mark.parametrize("name", width.USUAL)
def test_a_problem_has_about_the_size_that_was_asked_for(name):
    assert getattr(sized, name)(1000).signature.size == pytest.approx(1000, rel=0.15)


def test_steps_are_interpolated_along_a_power_law():
    assert width.steps_to(0.05, (100, 1600), (0.1, 0.025)) == pytest.approx(400)


def test_each_step_of_a_run_is_timed():
    (run,) = width.measure("diffusion", 200, [{"steps": 3, "test_samples": 2}])
    assert (run.unknowns, len(run.losses)) == (216, 3)
    assert run.error == pytest.approx(run.metrics["test_error"]["u"])


@pytest.mark.filterwarnings("ignore")
def test_the_calls_leave_the_files_that_the_commands_read(tmp_path):
    assert "`Problem`" in calls.time_calls(width.TINY, tmp_path)
    assert {"mesh.msh", "operator.h5", "inputs.npz"} <= {path.name for path in tmp_path.iterdir()}
