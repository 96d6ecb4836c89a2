"""The operator's own life: installed, killed, upgraded and down. The last test replaces it."""

import kube
import pytest
import yaml
from kube import ROOT, SYSTEM, job, name_of, sample, until


def test_the_manifests_are_what_the_types_and_the_chart_give(tmp_path):
    definitions = kube.run(ROOT / "target/image/paceline-operator", "crds")
    assert definitions == (ROOT / "charts/paceline/templates/crds.yaml").read_text(), (
        "make manifests"
    )
    kube.run(ROOT / "e2e/manifests.sh", tmp_path)
    made, kept = (folder / "paceline.yaml" for folder in (tmp_path, ROOT / "manifests"))
    assert made.read_text() == kept.read_text(), "make manifests"


def test_the_chart_checks_its_values_and_has_its_options():
    chart = ROOT / "charts/paceline"
    for wrong in "operator.replica=1", "operator.logLevel=loud", "webhook.enabled=maybe":
        with pytest.raises(kube.Refused, match="schema"):
            kube.helm("template", chart, "--set", wrong)
    values = "podMonitor.enabled=true,podMonitor.labels.a=b"
    values += ",alerts.enabled=true,dashboard.enabled=true"
    values += ",networkPolicy.enabled=true,webhook.enabled=false"
    values += ",networkPolicy.coordinatorFrom[0].ipBlock.cidr=10.0.0.0/8"
    made = {
        each["kind"]: each
        for each in filter(None, yaml.safe_load_all(kube.helm("template", chart, "--set", values)))
    }
    assert "MutatingWebhookConfiguration" not in made
    assert made["NetworkPolicy"]["spec"]["ingress"][0]["from"][1]["ipBlock"]["cidr"] == "10.0.0.0/8"
    assert made["PodMonitor"]["metadata"]["labels"]["a"] == "b"
    assert made["PrometheusRule"]["spec"] == yaml.safe_load(
        (chart / "files/alerts.yaml").read_text()
    )
    assert (
        made["ConfigMap"]["data"]["paceline.json"] == (chart / "files/dashboard.json").read_text()
    )
    SYSTEM.kubectl(
        "apply", "--dry-run=server", "--filename=-", text=yaml.safe_dump(made["NetworkPolicy"])
    )


@pytest.mark.alone
def test_a_killed_or_upgraded_operator_disturbs_no_job_and_starts_none_again(ns):
    ns.apply(job("running", "count"), job("finished", "once"), kube.too_deep())
    ns.apply(job("elastic", "grow", 2, pods=1, minPods=1))
    ns.wait("elastic", "Running")
    finished = ns.wait("finished", "Complete")
    ns.kubectl("delete", "job", "finished")
    ns.wait_for_log("running", "counting", count=2)
    members = ns.wait("running", "Running")["pods"]

    def restarts():
        pods = kube.operators()
        return {name_of(pod): pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods}

    earlier = restarts()
    kube.run("docker", "exec", kube.CONTROL_PLANE, "pkill", "-KILL", "-f", "^/paceline-operator")
    until(lambda: all(count > earlier[name] for name, count in restarts().items()))
    SYSTEM.kubectl("wait", "--for=condition=Ready", "pods", kube.OPERATOR, "--timeout=180s")
    before = kube.leader()
    kube.upgrade("--set", "operator.podAnnotations.upgraded=again")
    until(lambda: before not in map(name_of, kube.operators()))
    assert 'paceline_operator_jobs{state="Running"} 2' in until(
        lambda: (
            (text := kube.from_operators("/metrics")[kube.leader()]).count('result="admitted"} 3')
            and text
        )
    )

    ns.apply(sample("injected"))
    ns.release("running")
    status = ns.wait("running", "Complete")
    assert (status["epoch"], status["pods"], status["restarts"]) == (1, members, 0)
    assert ns.logs("running").count("counted in epoch 1") == 2
    ns.patch("elastic", pods=2)
    assert ns.wait("elastic", "Complete")["epoch"] == 2
    assert ns.status("finished") == finished
    assert "finished" not in map(name_of, ns.get("jobs"))


@pytest.mark.alone
def test_while_the_operator_is_down_jobs_end_and_only_injected_ones_cannot_begin(ns):
    ns.apply(job("running", "count"))
    ns.wait_for_log("running", "counting", count=2)
    kube.upgrade("--set", "operator.replicas=0")
    try:
        until(lambda: not kube.operators())
        with pytest.raises(kube.Refused, match="failed calling webhook"):
            ns.apply(plain := sample("injected"))
        del plain["metadata"]["labels"]
        kube.trainer(plain)["command"] = ["true"]
        kube.trainer(wrong := job("wrong", "once"))["resource"] = {}
        ns.apply(plain, wrong)
        ns.release("running")
        for name in "injected", "running":
            ns.kubectl("wait", "--for=condition=Complete", f"job/{name}", "--timeout=180s")
    finally:
        kube.upgrade()
    ns.wait("running", "Complete")
    ns.wait("wrong", "Failed")
    assert ns.ready("wrong")["reason"] == "InvalidSpec"


@pytest.mark.alone
def test_the_manifests_install_a_working_operator(new_namespace):
    kube.helm("uninstall", "--wait")
    kube.run("kubectl", "delete", "--filename", ROOT / "manifests", "--ignore-not-found")
    kube.run("kubectl", "apply", "--filename", ROOT / "manifests")
    SYSTEM.kubectl("rollout", "status", "deployment/paceline")
    ns = new_namespace()
    ns.apply(job("plain", "once"))
    ns.wait("plain", "Complete")
    assert ns.logs("plain") == "sum 2\n" * 2
    ns.apply(sample("injected"))
    ns.kubectl("wait", "--for=condition=Complete", "job/injected", "--timeout=180s")
