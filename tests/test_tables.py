"""``fxpils predict`` on tables, against the operator called from Python."""

import csv
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import ufl
from dolfinx import fem
from operators import square, surveyed

import fxpils as fx
from fxpils.cli import prediction
from fxpils.cli.commands import run

CLEAN = "design,k,c[0],c[1],f\nthin,1500,0.25,-0.5,0.1\nthick,2500.5,-0.75,1,0.2\n"
INPUTS = {"k": [1500, 2500.5], "c": np.array([[0.25, -0.5], [-0.75, 1]]), "f": [0.1, 0.2]}


@cache
def operator():
    V = fem.functionspace(square(), ("P", 1))
    u, f, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)
    k, c = fem.Constant(V.mesh, 1.0), fem.Constant(V.mesh, np.ones(2))
    source = f + ufl.dot(c, ufl.SpatialCoordinate(V.mesh))
    F = (k / 1e4 * ufl.inner(ufl.grad(u), ufl.grad(v)) + (u + u**3 - source) * v) * ufl.dx
    inputs = {
        "k": fx.Uniform(k, 1000, 3000),
        "c": fx.Uniform(c, -1, 1),
        "f": fx.GaussianField(f, 0.5),
    }
    outputs = {
        "heat": u * ufl.dx,
        "both": [u * ufl.ds, f * ufl.dx],
        "q": k * ufl.grad(u),
        "s": 2 * u,
    }
    return surveyed(fx.Problem(F, u, inputs=inputs, outputs=outputs))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    operator().save("operator.h5")


def predict(text, *flags, delimiter=","):
    Path("in.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    run(["predict", ".", "in.csv", "out.csv", "--overwrite", *flags])
    return read(delimiter)


def read(delimiter=","):
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file, delimiter=delimiter)
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def test_a_table_gets_the_numbers_and_the_extremes_of_fields():
    found = predict(CLEAN)
    inputs = INPUTS | {"f": np.outer(INPUTS["f"], np.ones(25))}
    results = {name: values.numpy() for name, values in operator()(inputs).items()}
    expected = {
        "heat": results["heat"][:, 0],
        "both[0]": results["both"][:, 0],
        "both[1]": INPUTS["f"],
        "max(abs(q))": np.hypot(results["q"][:, ::2], results["q"][:, 1::2]).max(axis=1),
        "max(s)": 2 * results["u"].max(axis=1),
        "min(s)": 2 * results["u"].min(axis=1),
    }
    assert list(found) == ["design", "k", "c[0]", "c[1]", "f", *expected]
    assert found["design"] == ["thin", "thick"]
    for name, values in expected.items():
        np.testing.assert_allclose(np.array(found[name], float), values, rtol=1e-12)
    assert list(predict(CLEAN, "--only", "u", "heat"))[5:] == ["max(u)", "min(u)", "heat"]

    run(["predict", ".", "in.csv", "out.npz"])
    np.testing.assert_allclose(np.load("out.npz")["both"], results["both"], rtol=1e-12)
    np.savez("in.npz", **inputs)
    run(["predict", ".", "in.npz", "out.csv", "--overwrite"])
    assert read() == {name: found[name] for name in expected}


@pytest.mark.parametrize("seed", range(16))
def test_any_way_of_saving_a_table_gives_the_same_result(seed):
    rng = np.random.default_rng(seed)
    delimiter, mark = ",;\t|"[seed % 4], ".,"[seed // 4 % 2]
    gap = rng.choice(["", "\u202f", "'", ",."[mark == ","]])
    rows = [line.replace(".", "#").split(",") for line in CLEAN.splitlines()]
    rows[2][1] = f"2{gap}500#5"
    rows[1][4] = "1#0E-01"
    order = rng.permutation(5)
    rows = [[row[i].replace("#", mark) for i in order] + [""] * (seed % 3) for row in rows]
    for _ in range(3):
        rows.insert(rng.integers(len(rows) + 1), [""] * rng.integers(6))
    rows[:0] = [["Study of k, f; May"], ["k"]][: rng.integers(3)]
    encoding, ending = rng.choice(["utf-8", "utf-8-sig"]), rng.choice(["\n", "\r\n", "\r"])
    with open("saved.csv", "w", encoding=encoding, newline="") as file:
        quoting = int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        csv.writer(file, delimiter=delimiter, lineterminator=ending, quoting=quoting).writerows(
            rows
        )
    found = predict(Path("saved.csv").read_bytes(), delimiter=delimiter)
    for name, cells in predict(CLEAN).items():
        assert found[name] == [cell.replace(".", mark) for cell in cells]


def test_other_numbers_tell_what_a_mark_before_three_digits_means():
    assert predict("k;c[0];c[1];f\n2000;1,000;0,5;0\n", delimiter=";")["c[0]"] == ["1,0"]
    assert predict("k,c[0],c[1],f\n2000,1.000,0,0\n")["c[0]"] == ["1.0"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("1500", '"1,500"'), "Line 2 of 'in.csv' has '1,500' for 'k', whose ','"),
        ("k;c[0];c[1];f\n1.500;0;0;0\n", "Write 1500 for the one, or 1.5000"),
        ("k;c[0];c[1];f\n1,500;0;0;0\n", "thousands or decimals"),
        ("k;c[0];c[1];f\n1.500;0,5;0;0\n", "thousands or decimals"),
        (CLEAN.replace("0.25", "0,25"), "Line 2 of 'in.csv' has 6 cells"),
        (CLEAN.replace(",k,", ",K [Pa],"), "Is 'K [Pa]' meant to be 'k'?"),
        (CLEAN.replace("design", "k"), "several columns named ['k']"),
        (CLEAN.replace("design", "c[2]"), "looks like the input 'c'"),
        (CLEAN.replace("design", "heat"), "already has"),
        (CLEAN.replace("0.2\n", "\n"), "Line 3 of 'in.csv' has nothing for 'f'"),
        (CLEAN.replace("1500", "1.5 kPa"), "'1.5 kPa' for 'k'"),
        (CLEAN.replace("1500", "1e999"), "finite number"),
        (CLEAN.replace("thin", '"thin'), "line 2 of 'in.csv'"),
        (CLEAN.replace("thin", "dünn").encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.splitlines()[0], "no rows"),
        ("", "no column"),
    ],
)
def test_a_table_that_is_unclear_is_refused_with_the_cause(text, cause, capsys):
    with pytest.raises(SystemExit):
        predict(text)
    assert cause in capsys.readouterr().err and not Path("out.csv").exists()


def test_a_row_out_of_range_is_named_by_its_line(monkeypatch, capsys):
    monkeypatch.setattr(prediction, "ROWS_AT_ONCE", 2)
    text = "Title\n\n" + CLEAN + "\nfine,2000,0,0,0\nstiff,9000,0,0,0\nsoft,10,0,0,0\n"
    with pytest.raises(SystemExit):
        predict(text)
    message = capsys.readouterr().err
    assert "'k' of line 8 of 'in.csv' reaches 9000" in message and "--extrapolate" in message
    assert not Path("out.csv").exists()
    assert predict(text, "--extrapolate")["design"] == ["thin", "thick", "fine", "stiff", "soft"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "line 8" in warning


def test_text_stays_text():
    guarded, plain = ["=1+1", "+a", "-x", "@b", "\t=c"], ["-3.5", "Träger", 'a "b", c\nd', "007"]
    with open("saved.csv", "w", encoding="utf-8", newline="") as file:
        rows = [[label, 2000, 0, 0, 0] for label in guarded + plain]
        csv.writer(file).writerows([["=name", "k", "c[0]", "c[1]", "f"], *rows])
    assert predict(Path("saved.csv").read_bytes())["'=name"] == ["'" + g for g in guarded] + plain
    assert Path("out.csv").read_text(encoding="utf-8").startswith("\ufeff")


def test_text_is_quoted_lest_another_delimiter_start_a_formula():
    predict("name;k;c[0];c[1];f\na,=1+1;2000;0,5;0;0\n", delimiter=";")
    assert Path("out.csv").read_text().splitlines()[1].startswith('"a,=1+1";2000,0;0,5;')


def test_the_input_is_never_replaced(capsys):
    Path("in.csv").write_text(CLEAN)
    with pytest.raises(SystemExit):
        run(["predict", ".", "in.csv", "in.csv", "--overwrite"])
    assert "read by this" in capsys.readouterr().err and Path("in.csv").read_text() == CLEAN


def test_a_uniform_flux_stays_uniform_on_each_rows_mesh():
    V, W = (fem.functionspace(domain, e) for domain in [square()] for e in (("P", 1), ("RT", 1)))
    u, w, v, c = fem.Function(V), fem.Function(W), ufl.TestFunction(V), fem.Constant(V.mesh, 0.0)
    problem = fx.Problem(
        (u - w[0]) * v * ufl.dx,
        u,
        inputs={"c": fx.Uniform(c, 0, 1), "w": fx.GaussianField(w, 0.5)},
        outputs={"flow": w[0] * ufl.dx},
        displacement=c * ufl.SpatialCoordinate(V.mesh),
    )
    surveyed(problem).save("operator.h5")
    flows = predict("c,w[0],w[1]\n0,0.5,0\n1,0.25,0.5\n")["flow"]
    assert [*map(float, flows)] == pytest.approx([0.5, 0.25 * 4])
