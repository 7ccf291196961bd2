"""The queries of the Grafana dashboard, by the row that they stand in."""

import json
import math

from tests.support.needs import ROOT
from tests.support.wait import wait_until

# The demo does not run these features, so their own tests look at their rows.
ROWS_BEYOND_THE_DEMO = {"Volumes", "Claims for GPUs and FPGAs", "Batch"}


def queries_by_row():
    rows, title = {}, ""
    for panel in json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]:
        title = panel["title"] if panel["type"] == "row" else title
        rows.setdefault(title, []).extend(target["expr"] for target in panel.get("targets", ()))
    return rows


def wait_for_data(prometheus, queries):
    for query in queries:
        filled = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        wait_until(lambda q=filled: any(math.isfinite(v) for _, v in prometheus.query(q)), filled)


def wait_for_row(prometheus, title):
    wait_for_data(prometheus, queries_by_row()[title])
