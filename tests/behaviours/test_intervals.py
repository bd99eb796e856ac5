import numpy as np
import pytest
import scipy

from offtarget.analysis.behaviours import change_over_probes, covariance, over_probes


def test_a_behaviour_that_was_never_seen_keeps_an_interval_by_its_probes():
    wilson = scipy.stats.binomtest(0, 16).proportion_ci(method="wilson")
    for answers in (1, 50):
        row = over_probes([[0] * answers] * 16)
        assert row == pytest.approx(
            {"answers": 16 * answers, "mean": 0, "low": 0, "high": wilson.high}
        )


@pytest.mark.parametrize("shape", [(0.3, 2), (0.3, 0.3), (20, 20)])
def test_the_interval_covers_a_rate_that_differs_between_probes(shape):
    rng, truth = np.random.default_rng(0), shape[0] / sum(shape)
    rows = [over_probes(rng.random((16, 2)) < rng.beta(*shape, (16, 1))) for _ in range(300)]
    assert np.mean([row["low"] <= truth <= row["high"] for row in rows]) > 0.9


def test_changes_are_paired_and_a_dropped_answer_has_no_covariance():
    assert change_over_probes([[1, 3], [50, 60]], [[4, 4], [57, 57]]) == {
        "change": 2,
        "change_low": 2,
        "change_high": 2,
    }
    assert covariance([1, 0, 9], [1.0, -1.0, None]) == 0.5
    assert covariance([1], [None]) is None
