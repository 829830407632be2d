"""The studies, at sizes that take seconds."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from studies.__main__ import STUDIES, main
from studies.cache import Cache
from studies.conditioning import Condition
from studies.data import Spec, on_training_set, problem_of, references
from studies.runner import Runner
from studies.sizes import QUICK


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("studies")


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_writes_its_page_and_resumes_without_training(name, folder, monkeypatch):
    main([name, "--quick", "--out", str(folder)])
    text = (folder / f"{name}.md").read_text()
    rows = [line for line in text.splitlines() if line.startswith("|")]
    assert len(rows) >= 4 and len({row.count("|") for row in rows}) == 1
    assert "diverged" not in text and "nan" not in text
    assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.delattr(Runner, "errors")  # Every run ends by calling it.
    main([name, "--quick", "--out", str(folder)])
    assert (folder / f"{name}.md").read_text() == text


def test_validation_alone_chooses_the_rate(tmp_path, monkeypatch):
    def train(self, run):
        validation = {1: float("nan"), 2: 0.3, 3: 0.2, 4: 0.4}[run.rate]
        return {"validation": {"u": validation}, "test": {"u": (run.seed + 1) / run.rate}}

    monkeypatch.setattr(Runner, "_train", train)
    runner = Runner(dataclasses.replace(QUICK, rates=(1, 2, 3, 4)), tmp_path)
    spec = runner.spec("poisson")
    (outcome,) = runner.compare([(spec, runner.method(spec, "plain"))], seeds=3)
    assert (outcome.rate, outcome.cell()) == ("3", "66.67 ± 33.33")


def test_two_workers_share_the_jobs(tmp_path):
    done, meeting = [], Barrier(2, timeout=60)

    def compute(job):
        done.append(job)
        meeting.wait()  # It returns only while the other worker has another job.
        return job**2

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: Cache(tmp_path).map(compute, range(4)), range(2)))
    assert results == [[0, 1, 4, 9]] * 2 and sorted(done) == [0, 1, 2, 3]
    assert (
        sorted(json.loads(p.read_text())["result"] for p in tmp_path.glob("*.json")) == results[0]
    )


def test_labels_are_solutions_and_the_sets_are_apart(folder):
    runner = Runner(QUICK, folder)
    spec = runner.spec("allen-cahn")
    labelled = on_training_set(runner.cache, spec, 2, labelled=True)
    inputs = labelled.sample(12, seed=0)
    expected = problem_of(spec).solve(inputs)
    torch.testing.assert_close(labelled.solve(inputs), expected, rtol=0, atol=1e-5)
    purposes = ("training", "validation", "test")
    starts = [references(runner.cache, spec, purpose, 2)[0]["u_old"] for purpose in purposes]
    assert len(torch.cat(starts).unique(dim=0)) == 6


def test_bad_sizes_are_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["main", "--quick", "--problems", "heat", "--out", str(tmp_path)])
    assert "There are no problems {'heat'}" in capsys.readouterr().err


def test_the_published_condition_number_of_stokes():
    condition = Condition(Spec("stokes", 0.035, 10), "published block norm", 16.0)
    assert condition.measure() == pytest.approx(1.870e6, rel=0.01)
