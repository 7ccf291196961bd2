"""The rules by example; tests/node/test_quantity.py holds the parser to the API server."""

from fractions import Fraction

import pytest

from agent.quantity import approximate_bytes, format_bytes, parse_quantity


@pytest.mark.parametrize(
    ("text", "value"),
    [
        pytest.param("1.5Gi", 3 * 2**29, id="binary"),
        pytest.param("250m", Fraction(1, 4), id="milli"),
        pytest.param("2E3", 2000, id="exponent"),
        pytest.param("2E", 2 * 10**18, id="exa"),
        pytest.param("-0.1n", Fraction(-1, 10**9), id="rounds-away-from-zero"),
        pytest.param("16Ei", 2**63 - 1, id="binary-is-capped"),
        pytest.param("Gi", 0, id="no-digits"),
    ],
)
def test_parse(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize("text", ["", "1K", "1 Gi", "1e1.5", "Ei", "1e999999999", "9" * 101])
def test_what_is_no_quantity_is_refused(text):
    with pytest.raises(ValueError, match="quantity"):
        parse_quantity(text)


@pytest.mark.parametrize(
    ("count", "exact", "rough"),
    [(0, "0", "0"), (1025, "1025", "1Ki"), (3 * 2**29, "1536Mi", "1.5Gi")],
)
def test_sizes_are_written_exactly_or_for_people(count, exact, rough):
    assert (format_bytes(count), approximate_bytes(count)) == (exact, rough)
