from structlog.testing import capture_logs

from agent.notice import Notice


def test_a_text_is_logged_when_it_is_new_and_again_when_it_comes_back():
    notice = Notice("scan failed", pool="ssd")
    with capture_logs() as entries:
        for texts in (["a"], ["a"], ["a", "b"], ["b"], [""], ["b"]):
            notice.set(*texts)
    assert [entry["reason"] for entry in entries] == ["a", "b", "b"]
    assert entries[0] == {
        "event": "scan failed",
        "log_level": "warning",
        "pool": "ssd",
        "reason": "a",
    }


def test_it_keeps_the_current_text_for_a_report():
    notice = Notice("scan failed")
    notice.set("the disk hangs", "", level="info")
    assert notice.text == "the disk hangs"
    notice.clear()
    assert notice.text == ""
