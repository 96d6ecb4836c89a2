"""Jobs that are refused, blocked, stuck or failing, and what the user is told."""

import json
import re

import kube
import pytest
from kube import condition, job, name_of, sample, trainer, until


def test_a_wrong_job_is_refused_at_apply_with_the_cause(ns):
    silent = job("a", "once")
    del trainer(silent)["command"]
    number, misspelt, unmounted = (job("a", "once") for _ in range(3))
    trainer(number)["env"] = [{"name": "EPOCHS", "value": 5}]
    trainer(misspelt)["resources"] = {"limit": {}}
    del unmounted["spec"]["template"]["spec"]["volumes"]
    for made, cause in [
        (number, "env.value"),
        (misspelt, "unknown field .*resources.limit"),
        (unmounted, "volumeMounts.*Not found"),
        (job("a", "once", sidecarResources={"limits": {"memory": "1GB"}}), 'limits have "1GB"'),
        (job("a", "once", pods=4096, spares=1), "including its spares"),
        (
            job("a", "once", pods=3, groups={"tensor": {"size": 2}}),
            "tensor does not divide .* 3 ranks",
        ),
        (job("a", "once", groups={"World": {}}), "must not be 'world'"),
        (silent, "must set command"),
        (job("a", "once", container="trainor"), "no container named trainor"),
        (job("a", "once", minPods=3), "minPods must not exceed pods"),
        (job("a", "once", transport="udp"), "transport must be quic, tcp or tcp-plain"),
        (job("a", "once", interface="10.0.0.0/33"), "interface must be a name"),
        (job("a", "once", pods=0), "spec.pods"),
        (job("a", "once", pods=4096, ranksPerPod=8), "at most 16384 ranks"),
        (job("a", "once", rankPerPod=2), "unknown field .*rankPerPod"),
    ]:
        with pytest.raises(kube.Refused, match=cause):
            ns.apply(made)

    ns.kubectl("apply", "--dry-run=server", "-f", kube.ROOT / "manifests/examples/gpu.yaml")
    [manual] = re.findall(
        r"```yaml\n(.*?)```", (kube.ROOT / "docs/kubernetes.md").read_text(), re.DOTALL
    )
    for text in manual, (kube.ROOT / "operator/fixtures/job-v1alpha1.json").read_text():
        ns.kubectl("apply", "--dry-run=server", "--filename=-", text=text)
    ns.apply(job("a", "once", suspend=True), job("b", "once", suspend=True, minPods=1, spares=1))
    for made, cause in [
        (job("b", "once", pods=1, minPods=1, spares=1), "cannot be scaled down"),
        (job("a", "once", pods=3), "pods can change only in a job with minPods"),
        (job("a", "count"), "template cannot change"),
    ]:
        with pytest.raises(kube.Refused, match=cause):
            ns.apply(made)


def test_a_wrong_injected_job_is_refused_at_apply_with_the_cause(ns):
    drain = "paceline.dev/drain-seconds"
    for change, cause in [
        (lambda made: trainer(made).pop("command"), "must set command"),
        (lambda made: made["spec"].pop("completionMode"), "completionMode: Indexed"),
        (lambda made: made["spec"].update(parallelism=1), "parallelism must equal completions"),
        (
            lambda made: made["metadata"]["annotations"].update({"paceline.dev/groups": "a=3"}),
            "divide",
        ),
        (
            lambda made: made["metadata"]["annotations"].update({"paceline.dev/container": "x"}),
            "named",
        ),
        (
            lambda made: made["metadata"]["annotations"].update({drain: "30"}),
            "less than the pod's terminationGracePeriodSeconds of 30",
        ),
        (
            lambda made: made["spec"]["template"].update(metadata={"annotations": {drain: "3"}}),
            "drain-seconds belongs on the Job",
        ),
    ]:
        change(made := sample("injected"))
        made["metadata"]["labels"]["paceline.dev/inject"] = "True"
        with pytest.raises(kube.Refused, match=cause):
            ns.apply(made)

    (made := sample("injected"))["spec"]["suspend"] = True
    ns.apply(made)
    for annotation, cause in (
        ("timeout-seconds=1h", "must be a number"),
        ("min-pods=1", "cannot be changed"),
    ):
        with pytest.raises(kube.Refused, match=cause):
            ns.kubectl("annotate", "job", "injected", f"paceline.dev/{annotation}")


def test_a_job_that_a_policy_refuses_waits_until_it_relents(ns):
    rule = {
        "apiGroups": ["batch"],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["jobs"],
    }
    here = {"matchLabels": {"kubernetes.io/metadata.name": ns.name}}
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
            "validations": [{"expression": "false", "message": "not today"}],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": ns.name, "validationActions": ["Deny"]},
    }
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": ns.name}}
    ns.apply(*({**head, "kind": kind, "spec": spec} for kind, spec in specs.items()))

    def is_in_force():
        try:
            ns.kubectl("create", "job", "try", "--image=none", "--dry-run=server")
        except kube.Refused:
            return True

    until(is_in_force)
    ns.apply(job("refused", "once", pods=1))
    ns.wait("refused", "Pending")
    assert "not today" in ns.ready("refused")["message"]
    ns.kubectl("delete", ",".join(specs), ns.name)
    ns.wait("refused", "Complete")


def test_malformed_jobs_say_why_and_stall_no_other(ns):
    absent, unmounted = job("absent", "once"), job("unmounted", "once", pods=1)
    trainer(absent).update(image="absent:1", imagePullPolicy="Never")
    unmounted["spec"]["template"]["spec"]["volumes"][0]["configMap"]["name"] = "missing"
    ns.apply(kube.too_deep(), absent, unmounted, job("n" * 63, "once"), job("sound", "once"))
    ns.wait("deep", "Failed")
    assert (
        ns.ready("deep")["reason"] == "InvalidSpec" and "recursion" in ns.ready("deep")["message"]
    )
    ns.wait("sound", "Complete")
    ns.wait("n" * 63, "Complete")
    until(lambda: ns.ready("absent")["reason"] == "ErrImageNeverPull")
    until(lambda: 'configmap "missing" not found' in ns.ready("unmounted")["message"])


def test_a_trainer_that_fails_is_named_with_its_last_error(ns):
    ns.apply(job("failing", "fail", 3, pods=3, ranksPerPod=2))
    status = ns.wait("failing", "Failed")
    failed, pod = condition({"status": status}, "Failed"), status["pods"][1]
    assert failed["reason"] == "RankFailed"
    assert failed["message"].startswith(f"rank 3 (pod {pod['name']} on {pod['node']})")
    for thing in "cjob/failing", f"pod/{pod['name']}":
        assert "KeyError: \"no column 'label'\"" in ns.kubectl("describe", thing)
    [verdict] = ns.events("failing", "Verdict")
    assert "rank 3" in verdict and verdict == status["lastVerdict"]
    until(lambda: not ns.pods("failing", "Running"))
    ns.kubectl("delete", "pods", "--all")
    trace = json.loads(ns.tool("trace", "failing", "--json"))
    assert 3 in {call["rank"] for pod in trace["pods"] for call in pod["calls"]}


def test_a_job_that_is_not_elastic_fails_with_a_deleted_pod_or_at_its_deadline(ns):
    ns.apply(job("rigid", "count"), job("late", "count", pods=1, activeDeadlineSeconds=5))
    ns.wait_for_log("rigid", "counting", count=2)
    deleted = name_of(ns.pods("rigid")[1])
    ns.kubectl("delete", "pod", deleted)
    ns.wait("rigid", "Failed")
    assert deleted in ns.ready("rigid")["message"]
    ns.wait("late", "Failed")
    assert ns.ready("late")["reason"] == "DeadlineExceeded"


def test_a_quota_that_blocks_the_pods_shows_in_ready(ns):
    ns.kubectl("create", "quota", "small", "--hard=pods=1")
    until(lambda: ns.get("quota", "small")["status"])
    ns.apply(job("blocked", "once"))
    until(lambda: "exceeded quota: small" in ns.ready("blocked").get("message", ""))
    assert (ns.ready("blocked")["status"], ns.ready("blocked")["reason"]) == (
        "False",
        "PodsNotCreated",
    )
    ns.kubectl("delete", "quota", "small")
    ns.wait("blocked", "Complete")


def test_a_long_wait_sets_stalled_well_before_the_timeout(ns):
    ns.apply(job("stuck", "dawdle", 1, pods=3, timeoutSeconds=100))
    status = ns.wait("stuck", "Stalled")
    stalled, pod = condition({"status": status}, "Stalled"), status["pods"][1]
    assert condition({"status": status}, "Ready")["message"] == stalled["message"]
    assert "after the data" in stalled["message"]
    assert f"waiting for rank 1 (pod {pod['name']} on {pod['node']})" in stalled["message"]
    until(lambda: ns.events("stuck", "Stalled") == [stalled["message"]])
    # On a busy node a sidecar can miss a survey, which then rightly calls it silent.
    finding = f"! rank 1 (pod {pod['name']} on {pod['node']}) has kept"
    until(lambda: finding in ns.tool("status", "stuck"))
    until(lambda: json.loads(ns.tool("status", "stuck", "--json"))["waiting_for"] == [1])
    page = ns.kubectl(
        "get", "--raw", f"/api/v1/namespaces/{ns.name}/pods/{pod['name']}:7701/proxy/metrics"
    )
    assert "paceline_epoch 1" in page
    ns.release("stuck")
    assert condition({"status": ns.wait("stuck", "Complete")}, "Stalled")["status"] == "False"


def test_a_straggler_gets_an_event_and_a_nan_fails_the_job(ns):
    ns.apply(job("slow", "straggle", 1, checkFinite=True))
    [event] = until(lambda: ns.events("slow", "Straggler"))
    assert event.startswith("rank 1 (pod slow-1-") and "costs the job" in event
    ns.release("slow")
    ns.wait("slow", "Failed")
    assert re.search(r"NonFiniteError: .*rank 1", ns.logs("slow"))
