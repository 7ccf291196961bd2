"""A real Prometheus, and its promtool."""

from pathlib import Path
from urllib.parse import urlencode

import yaml

from tests.support.machine import Machine
from tests.support.needs import need_programs
from tests.support.wait import wait_until


def promtool(*arguments, **options):
    """Run promtool; ``options`` are those of ``Machine.run``."""
    need_programs("promtool")
    return Machine().run("promtool", *arguments, **options)


class Prometheus:
    """Scrapes ``targets`` (``host:port``) on ``machine`` each second, as job ``device-agent``."""

    def __init__(self, machine, directory, targets, rule_files=()):
        need_programs("prometheus")
        directory = Path(directory)
        settings = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(file) for file in rule_files],
            "scrape_configs": [
                {"job_name": "device-agent", "static_configs": [{"targets": list(targets)}]}
            ],
        }
        (directory / "prometheus.yaml").write_text(yaml.safe_dump(settings))
        self._machine = machine
        self._address = f"127.0.0.1:{machine.free_port()}"
        self.process = machine.spawn(
            "prometheus",
            f"--config.file={directory / 'prometheus.yaml'}",
            f"--storage.tsdb.path={directory / 'data'}",
            f"--web.listen-address={self._address}",
            log=directory / "prometheus.log",
        )
        wait_until(lambda: self.get("/-/ready").status == 200, f"Prometheus (see {directory})")

    def get(self, route):
        return self._machine.http(f"http://{self._address}{route}")

    def query(self, expression):
        """Return an instant query's result as (labels, value) pairs."""
        response = self.get("/api/v1/query?" + urlencode({"query": expression}))
        if response.status != 200:
            raise ValueError(f"{expression}: {response.text}")
        series = response.json()["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in series]

    def wait_query(self, expression, timeout=60):
        """Wait until a query has a result, and return it."""
        return wait_until(lambda: self.query(expression), expression, timeout=timeout, interval=0.2)

    def close(self):
        self.process.kill()
        self.process.wait()
