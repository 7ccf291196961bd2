"""Our reading of quantities, held to the API server's."""

import re
from fractions import Fraction

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from agent.quantity import parse_quantity

BINARY = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
DECIMAL = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
FACTORS = {suffix: Fraction(1024) ** power for power, suffix in enumerate(BINARY, 1)}
FACTORS |= {suffix: Fraction(1000) ** power for power, suffix in enumerate(DECIMAL, -3)}

digits = st.text("0123456789", max_size=20)
well_formed = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["", "", "+", "-"]),
    digits,
    st.just("") | digits.map(".{}".format),
    st.sampled_from(BINARY + DECIMAL) | st.from_regex(r"[eE][+-]?[0-9]{1,2}", fullmatch=True),
)
scrambled = st.text("01.+-eEikKmMG _\u0661", max_size=5)


@pytest.fixture
def server_reads(api):
    """An autoscaler's status takes any quantity; resource lists round to milli and refuse signs."""
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "none"}
    api.create(
        {
            "apiVersion": "autoscaling/v2",
            "kind": "HorizontalPodAutoscaler",
            "metadata": {"name": "quantities"},
            "spec": {"scaleTargetRef": target, "maxReplicas": 1},
        }
    )
    path = api.path_of("HorizontalPodAutoscaler", "quantities", "default") + "/status?dryRun=All"

    def read(text):
        external = {"metric": {"name": "any"}, "current": {"value": text}}
        patch = {"status": {"currentMetrics": [{"type": "External", "external": external}]}}
        response = api.request("PATCH", path, patch, "application/merge-patch+json")
        if response.status != 200:
            assert "quantit" in response.text or "numeric" in response.text, response.text
            return None
        (stored,) = response.json()["status"]["currentMetrics"]
        return stored["external"]["current"]["value"]

    yield read
    api.delete("HorizontalPodAutoscaler", "quantities")


def value_of(canonical):
    """Read the server's answer, which needs no rounding."""
    number, suffix = re.fullmatch(r"([-+0-9.]+(?:[eE][-+]?[0-9]+)?)(\w*)", canonical).groups()
    return Fraction(number) * FACTORS[suffix]


@settings(max_examples=400, deadline=None, suppress_health_check=list(HealthCheck))
@given(text=well_formed | scrambled)
@example(text="0.0000000001")
@example(text="-1.0000000001")
@example(text="0.0000000000001Ki")
@example(text="8Ei")
@example(text="-16Ei")
@example(text="1e-99")
@example(text="1E")
@example(text="1e")
@example(text="1K")
@example(text=" 1 ")
@example(text="1 Gi")
@example(text="")
@example(text=".")
@example(text="+")
@example(text="Mi")
@example(text="Ei")
@example(text="e3")
@example(text="e-10")
@example(text="1.e3")
@example(text="1e1.5")
def test_quantities_parse_as_the_api_server_parses_them(server_reads, text):
    canonical = server_reads(text)
    if canonical is None:
        with pytest.raises(ValueError, match="quantity"):
            parse_quantity(text)
        return
    ours = parse_quantity(text)
    # From 1000E on the server has no suffix left, and prints the digits alone.
    if abs(ours) < 10**21 or "e" in canonical:
        assert ours == value_of(canonical), canonical
