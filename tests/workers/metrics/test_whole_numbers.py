"""`numeric_match` compares whole numbers, never the tail of one."""

import pytest

from workers.metrics import numeric_match

DIFFERENT = [
    ("5/8", "3/8"),
    ("5 / 8", "8"),
    ("7e3", "3"),
    ("1E-3", "-3"),
    ("4^3", "3"),
    ("4**3", "5**3"),
    ("6 × 10^8", "3 × 10^8"),
    ("10²", "10"),
    ("2 1/2", "3 1/2"),
    ("2½", "2"),
    (r"\frac{5}{8}", r"\frac{3}{8}"),
    (r"-\dfrac{5}{8}", "5/8"),
    (r"\sqrt{7}", "7"),
    ("1.5√2", "2.5√2"),
    (r"\frac{3\pi}{4}", "π/4"),
    ("2π", "2"),
    ("1,00,000", "2,00,000"),
    ("9:45", "11:45"),
    ("2031-05-17", "2030-06-17"),
    ("17/05/2031", "18/05/2031"),
    ("1.4.2", "1.4"),
    ("3,75", "4,75"),
    ("1.200,50", "2.200,50"),
    ("12 500", "13 500"),
    ("40 m^2", "60 m^2"),
    ("1/0", "2/0"),
    ("9^99999999999999999999", "8^99999999999999999999"),
    ("1e99999999999999999999999", "2e99999999999999999999999"),
    ("1e-9999999/3", "2e-9999999/3"),
]
EQUAL = [
    ("It is 5/8.", "0.625"),
    ("2/6", "1/3"),
    ("7e3", "7,000"),
    ("-2.5E-1", "-1/4"),
    ("4^3", "64"),
    (r"6 \times 10^{-2}", "6×10⁻²"),
    ("2 1/2", "2½"),
    ("-2 1/2", "-2.5"),
    (r"\boxed{\frac{5}{8}}", "5/8"),
    ("at 9:45.", "9:45"),
    ("3,75 euros", "3,75"),
    ("12 500", "12500"),
    ("₹12,50,000", "1250000"),
    (r"\frac{3\pi}{4}", "3π/4"),
    ("7 παιδιά", "7"),
    ("40 m^2", "40 m²"),
    ("Step 1: **18**", "18"),
    ("Total:18%", "18"),
    ("20 / 4 = 5", "5"),
    ("$15/hour", "15"),
    ("3 x 4 = 12", "12"),
]


@pytest.mark.parametrize(("answer", "reference"), DIFFERENT)
def test_numbers_that_only_end_alike_differ(answer, reference):
    assert numeric_match([], [answer, answer], [reference, answer]) == [False, True]


@pytest.mark.parametrize(("answer", "reference"), EQUAL)
def test_one_value_matches_however_it_is_written(answer, reference):
    assert numeric_match([], [answer], [reference]) == [True]
