import itertools
import json
from fractions import Fraction

import numpy as np
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

from offtarget.analysis.page import p_value
from offtarget.analysis.power import Design, fisher_power, pair_power
from offtarget.analysis.statistics import fisher, holm, mean_interval, newcombe, sign_flip
from offtarget.cli import main


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=8))
def test_the_sign_flip_test_counts_every_choice_of_signs(values):
    sums = [sum(signed) for signed in itertools.product(*((v, -v) for v in values))]
    expected = sum(abs(total) >= abs(sum(values)) for total in sums) / len(sums)
    assert sign_flip([Fraction(value, 512) for value in values]) == expected


def test_unequal_denominators_give_scipys_exact_p():
    values = [Fraction(n * n % 23 - 8, 500 + n) for n in range(9)] + [Fraction(8, 500), Fraction(0)]
    test = scipy.stats.permutation_test(
        [np.array(values, float)], np.sum, permutation_type="samples", n_resamples=np.inf
    )
    assert sign_flip(values) == pytest.approx(test.pvalue, rel=1e-12)


@pytest.mark.parametrize(("pairs", "error"), [(22, 0), (40, 0), (41, 0.01), (120, 0.01)])
def test_many_pairs_of_nearly_one_size_give_the_sign_tests_p(pairs, error):
    # Every denominator differs. The negative ones are the largest, so that they decide all ties.
    negative = pairs * 2 // 5
    values = [Fraction(-1 if n < negative else 1, 10**6 + n) for n in range(pairs)]
    expected = 2 * scipy.stats.binom.cdf(negative, pairs, 0.5)
    assert sign_flip(values) == pytest.approx(expected, rel=1e-12, abs=error)
    assert not error or sign_flip(values[::-1]) == sign_flip(values)


def test_the_interval_is_students():
    assert mean_interval([1, 2, 3]) == pytest.approx((2, -0.4841, 4.4841), abs=1e-4)
    assert mean_interval([2, 2]) == (2, 2, 2)


def test_newcombes_interval_solves_wilsons_equation():
    # For 10 of 10, Wilson's interval begins at n / (n + z^2); for 0 of 10 it is the mirror image.
    gap = 1 - 10 / (10 + 1.959964**2)
    assert newcombe(10, 10, 0, 10) == pytest.approx((1, 1 - 2**0.5 * gap, 1))
    assert newcombe(0, 10, 0, 10) == pytest.approx((0, -gap, gap))


@pytest.mark.parametrize("values", [[], [0.3], [0.2, 0.11, 0.12], [0.9, 0.1, 0.01, 0.1, 0.2]])
def test_holm_rejects_what_the_step_down_procedure_does(values):
    ordered = sorted(values)
    rejected = list(
        itertools.takewhile(lambda n: ordered[n] * (len(values) - n) <= 0.3, range(len(values)))
    )
    assert (
        sorted(p for p, own in zip(values, holm(values), strict=True) if own <= 0.3)
        == ordered[: len(rejected)]
    )


def test_a_rounded_p_stays_on_its_side_of_the_level():
    assert [p_value(p) for p in (0.0499, 0.0501, 0.2063)] == ["0.05", "0.0501", "0.21"]


@pytest.mark.parametrize(("runs", "alpha"), [(1, 0.05), (3, 0.1), (7, 0.05), (10, 0.05 / 3)])
def test_exact_power_sums_scipys_test_over_every_result(runs, alpha):
    counts, pmf = range(runs + 1), scipy.stats.binom.pmf
    rejects = np.array(
        [[fisher(a, runs, b, runs) <= alpha + 1e-12 for b in counts] for a in counts]
    )
    expected = pmf(counts, runs, 0.7) @ rejects @ pmf(counts, runs, 0.15)
    assert fisher_power(runs, 0.7, 0.15, alpha) == pytest.approx(expected)


@pytest.mark.parametrize("pairs", [10, 30])
def test_simulated_power_holds_its_level_and_is_near_the_t_tests(pairs):
    assert pair_power(pairs, 0, 1) == pytest.approx(0.05, abs=0.012)
    critical = scipy.stats.t.ppf(0.975, pairs - 1)
    expected = scipy.stats.nct.sf(critical, pairs - 1, 0.5 * pairs**0.5)
    assert pair_power(pairs, -5, 10) == pytest.approx(expected, abs=0.03)
    assert pair_power(5, 100, 1) == 0


@pytest.mark.parametrize("rates", [(0.8, 0.2), (1, 0), (0.5, 0.9), (0.3, 0.05)])
@pytest.mark.parametrize("target", [0.5, 0.85])
def test_no_smaller_study_reaches_the_target(rates, target):
    design = Design.of_rates(*rates, 3)
    assert design.needed(target) == next(n for n in range(1, 99) if design.power(n) >= target)


def test_the_command_gives_power_and_hours(capsys):
    assert main(["power", "--rates", "80%,0.2", "--step-seconds", "18", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    rows = {row["seeds"]: (round(row["power"], 2), row["gpu_hours"]) for row in plan["rows"]}
    assert (plan["needed"], rows[5], rows[12]) == (12, (0.38, 10), (0.81, 24))
    assert main(["power", "--rates", "0.5,0.5"]) == 0
    assert "needs more than 500 seeds" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--rates 80,20", "from 0 to 1"),
        ("--rates 0.8", "two rates"),
        ("--effect 5", "both --effect and --sd"),
        ("--effect 5 --sd 0", "above 0"),
        ("--effect nan --sd 1", "points"),
        ("--effect 5 --sd 1 --alpha 1e-5", "raise --alpha"),
        ("--sizes 0", "from 1 to 500"),
    ],
)
def test_bad_input_gets_one_line(options, cause, capsys):
    try:
        code = main(["power", *options.split()])
    except SystemExit as refusal:
        code = refusal.code
    [line] = capsys.readouterr().err.splitlines()
    assert code and cause in line
