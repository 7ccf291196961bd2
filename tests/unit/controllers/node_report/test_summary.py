import pytest

from agent.cluster.summary import MAX_BYTES, ResourceSummary, Summary, Why, read_summary
from agent.controllers.node_report.summary import encode_bounded


def summary(resources, devices, reason):
    why = tuple(Why(f"device-{number}", "cordoned", reason) for number in range(devices))
    return Summary(
        "1", tuple(ResourceSummary(f"a.b/r{number}", 8, why=why) for number in range(resources))
    )


def test_a_summary_that_fits_is_kept_whole():
    assert read_summary(encode_bounded(summary(3, 2, "a fan"))) == summary(3, 2, "a fan")


@pytest.mark.parametrize(("resources", "keeps_all"), [(1, True), (40, True), (500, False)])
def test_a_large_summary_gives_up_reasons_before_resources_and_says_so(resources, keeps_all):
    text = encode_bounded(summary(resources, 56, "\N{FIRE}" * 200))
    assert len(text.encode()) <= MAX_BYTES
    assert read_summary(text).shortened
    assert (len(read_summary(text).resources) == resources) == keeps_all
