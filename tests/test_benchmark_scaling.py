from pathlib import Path

import pytest

from benchmarks import scaling


def test_every_part_of_a_step_is_seen_and_the_model_gives_back_one_rank(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    one = scaling.launch(1, batch=1, steps=2, size=0.25)
    assert all(one[term] > 0 for term in scaling.TERMS)
    forecast = scaling.forecast(one, 1, bandwidth=1.0, latency=1.0)
    assert forecast == pytest.approx(one["step"] - one["exchange"])
