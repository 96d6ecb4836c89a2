"""The metrics, the alerts and the dashboard, against a real Prometheus."""

import json
import shutil
import subprocess
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import faults
import network
import pytest
from jobs import ROOT, check, finish, marker, needs_namespaces, run, wait_until

from tools import train

PROMETHEUS, PROMTOOL = shutil.which("prometheus"), shutil.which("promtool")
pytestmark = pytest.mark.skipif(not PROMTOOL, reason="Prometheus is not installed")


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=20) as reply:
        return reply.read().decode()


def query(expression):
    try:
        reply = get(f"http://127.0.0.1:9090/api/v1/query?{urlencode({'query': expression})}")
    except OSError:
        return []
    return json.loads(reply)["data"]["result"]


def scrape():
    job = {"namespace": "here", "job_name": "late"}
    pods = [
        {"targets": [f"{network.address(pod)}:7701"], "labels": {**job, "pod": f"late-{pod}"}}
        for pod in range(3)
    ]
    scraping = {"job_name": "paceline", "scrape_interval": "1s", "static_configs": pods}
    marker("prometheus.json").write_text(json.dumps({"scrape_configs": [scraping]}))
    flags = [f"--config.file={marker('prometheus.json')}", f"--storage.tsdb.path={marker('data')}"]
    faults.ip("link set lo up")
    server = subprocess.Popen(
        [PROMETHEUS, *flags, "--web.listen-address=127.0.0.1:9090", "--log.level=error"]
    )
    try:
        wait_until(lambda: query('paceline_straggler_cost_ratio{rank="1"} > 0.5'))
        dashboard = json.loads((ROOT / "charts/paceline/files/dashboard.json").read_text())
        for panel in dashboard["panels"]:
            expression = panel["targets"][0]["expr"]
            for name, value in {**job, "__rate_interval": "1m"}.items():
                expression = expression.replace(f"${name}", value)
            wait_until(lambda expression=expression: query(expression))
        # Every call has 1,024 values of four bytes.
        sizes = query('paceline_call_bytes_total{call="allreduce"} / paceline_calls_total')
        assert [series["value"][1] for series in sizes] == ["4096"] * 3
        waiting = query("paceline_call_waiting_seconds_total / paceline_calls_total > 0.05")
        assert {series["metric"]["pod"] for series in waiting} == {"late-0", "late-2"}
    finally:
        server.kill()
        server.wait()
    page = get(f"http://{network.address(0)}:7701/metrics")
    checked = finish([PROMTOOL, "check", "metrics"], input=page)
    assert "paceline_calls_total" in page and checked.returncode == 0, (
        checked.stdout + checked.stderr
    )


def scraped(comm):
    train(comm, scrape, seconds=0.11 if comm.rank == 1 else 0.02)


@pytest.mark.alone
@needs_namespaces
def test_prometheus_scrapes_a_job_and_every_panel_has_data():
    check(job := run(scraped, 3, flags=["--metrics-port=7701"], mtu=1500), range(3))
    assert job.stderr.count("keeps arriving") == 1


def test_each_alert_fires_for_its_fault_alone():
    done = finish([PROMTOOL, "test", "rules", ROOT / "tests/alerts.yaml"])
    assert done.returncode == 0, done.stdout + done.stderr
