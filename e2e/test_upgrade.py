"""An upgrade from an earlier release, with that release's jobs. `make test-upgrade` runs it."""

import json
import os

import kube
import pytest
import stepping
from kube import ROOT, condition, job, name_of, sample, until

CHART = os.environ.get("PREVIOUS_CHART")
# Their ranks use the package of their own sidecar, and not the newer one in the image.
OWN = {"providePythonPackage": True}


def images(ns, name):
    return {pod["spec"]["initContainers"][0]["image"] for pod in ns.pods(name)}


def trace(ns, name):
    return json.loads(ns.tool("trace", name, "--json"))


@pytest.mark.alone
@pytest.mark.skipif(not CHART, reason="`make test-upgrade` builds the release to upgrade from")
def test_the_jobs_of_the_earlier_release_go_on_and_what_it_stored_opens(new_namespace):
    kube.helm("uninstall", "--wait")
    kube.run("kubectl", "delete", "--filename", ROOT / "manifests", "--ignore-not-found")
    values = "--values", ROOT / "e2e/kind/values.yaml", "--set=image.tag=previous"
    kube.helm("install", CHART, *values, "--create-namespace", "--wait")
    ns = new_namespace()
    injected = sample("injected")
    injected["metadata"]["annotations"]["paceline.dev/provide-python-package"] = "true"
    injected["spec"]["template"] = job("injected", "count")["spec"]["template"]
    ns.apply(job("fixed", "count", **OWN), job("finished", "once", **OWN))
    ns.apply(job("failed", "fail", 1, **OWN), job("waiting", "once", suspend=True, **OWN))
    first = stepping.start(ns, 3, minPods=2, **OWN)
    # Sidecars have reached the operator's Service by now, so the API server can reach the webhook.
    ns.apply(injected)
    ns.wait_for_log("fixed", "counting", count=2)
    ns.wait_for_log("injected", "counting", count=4)
    ended = {"finished": ns.wait("finished", "Complete"), "failed": ns.wait("failed", "Failed")}
    until(lambda: not ns.pods("failed", "Running") and ns.get("collectivetraces"))
    ns.kubectl("delete", "pods", "--selector=job-name=failed")
    stored = trace(ns, "failed")
    assert 1 in {call["rank"] for pod in stored["pods"] for call in pod["calls"]}
    epoch, old_leader = ns.status(stepping.NAME)["epoch"], kube.leader()

    kube.upgrade("--reset-values")
    until(lambda: old_leader not in map(name_of, kube.operators()))
    until(lambda: len(ns.get("pods", labels="paceline.dev/holds-state")) == 7)
    for name, status in ended.items():
        assert ns.status(name) == {"spares": 0} | status
    assert trace(ns, "failed") == stored
    assert ns.wait(stepping.NAME, "Running")["epoch"] == epoch

    # The new operator regroups the old sidecars.
    stays, leaves = first[0]["name"], first[1]["name"]
    until(lambda: ns.evict(leaves))
    stepping.whole(ns, 3, without=leaves)
    ns.patch(stepping.NAME, pods=4)
    stepping.whole(ns, 4)
    assert images(ns, stepping.NAME) == {"paceline:previous"}
    ns.patch("waiting", suspend=False)
    ns.apply(job("new", "once"))
    for name in stepping.NAME, "fixed", "injected":
        ns.release(name)
    for name in stepping.NAME, "fixed", "waiting", "new":
        assert ns.wait(name, "Complete")["restarts"] == 0
    until(lambda: condition(ns.get("job", "injected"), "Complete"))
    made = [step for step, _, _ in stepping.steps(ns, stays)]
    assert made == list(range(len(made))) and not ns.events(stepping.NAME, "Verdict")
    assert ns.logs("fixed").count("counted in epoch 1") == 2
    assert images(ns, "new") == {f"paceline:{kube.VERSION}"}
