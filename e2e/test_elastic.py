"""The elastic example, while its pods are deleted, lost, added and removed."""

import re

import kube
import loops
import pytest
from kube import job, name_of, until

NAME = "elastic"


def start(ns, pods):
    """The minimum is lowered later, or a pod that is slow to start would miss the first epoch."""
    ns.apply(job(NAME, "slow_digits", pods=pods, minPods=pods))
    ns.wait_for_log(NAME, f"of {pods} from step", count=pods)
    ns.patch(NAME, minPods=2)
    until(lambda: ns.get("job", NAME)["metadata"]["annotations"]["paceline.dev/min-pods"] == "2")
    return ns.wait(NAME, "Running")["pods"]


def regrouped(ns, size, without=()):
    """The members, once `size` of them have made a step together."""

    def fits(status):
        names = {pod["name"] for pod in status["pods"]}
        return status["members"] == size and names.isdisjoint(pod["name"] for pod in without)

    members = ns.wait(NAME, "Running", fits)["pods"][:size]
    for rank, pod in enumerate(members):
        until(
            lambda r=rank, p=pod: re.search(
                rf"rank {r} of {size} from step \d+\n$", ns.log(p["name"])
            )
        )
    return members


def finish(ns, members, newcomers):
    ns.release(NAME)
    assert ns.wait(NAME, "Complete")["restarts"] == 0
    logs = {pod["name"]: ns.log(pod["name"]) for pod in members}
    [(_, accuracy)] = {
        re.search(r"weights (\w+) after 460 steps; held-out accuracy: (.*)%", log).groups()
        for log in logs.values()
    }
    assert float(accuracy) >= 95
    told = " ".join(ns.events(NAME, "EpochStarted"))
    joined = [name for name in logs if re.search(f"joined: [^;]*{name}", told)]
    assert len(joined) == newcomers, told
    first_steps = [int(re.search(r"from step (\d+)", log)[1]) for log in logs.values()]
    assert sum(step > 0 for step in first_steps) == newcomers, logs
    assert not any("starting it again" in log for log in logs.values())
    until(lambda: not ns.pods(NAME, "Running"))
    return logs


def test_deleted_pods_leave_between_steps_and_their_replacements_catch_up(ns):
    members = start(ns, 3)
    for index in 2, 0:
        ns.kubectl("delete", "pod", members[index]["name"], "--wait=false")
        members = regrouped(ns, 3, without=[members[index]])
    logs = finish(ns, members, newcomers=2)
    assert "regrouping" not in logs[members[1]["name"]]
    assert not ns.events(NAME, "Verdict")


def test_the_others_go_on_when_pod_0_is_killed(ns):
    first = start(ns, 3)
    container = ns.get("pod", first[0]["name"])["status"]["containerStatuses"][0]["containerID"]
    kill = ["ctr", "--namespace=k8s.io", "tasks", "kill", "--all", "--signal=KILL"]
    kube.run("docker", "exec", first[0]["node"], *kill, container.removeprefix("containerd://"))
    logs = finish(ns, regrouped(ns, 3, without=first[:1]), newcomers=1)
    assert "rank 0 of 2 from step" in logs[first[1]["name"]]
    assert any(first[0]["name"] in verdict for verdict in ns.events(NAME, "Verdict"))


def test_a_failed_trainer_is_replaced_though_another_container_lives_on(ns):
    made = job(NAME, "replace_rank_1", minPods=2)
    logger = {"name": "logger", "image": kube.trainer(made)["image"], "command": ["sleep", "3600"]}
    made["spec"]["template"]["spec"]["containers"].append(logger)
    made["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 1
    ns.apply(made)
    assert ns.wait(NAME, "Complete")["epoch"] == 2
    assert "whose trainer has failed" in ns.events(NAME, "PodGivenUp")[0]


def test_the_job_grows_and_shrinks(ns):
    start(ns, 2)
    ns.patch(NAME, pods=4)
    members = regrouped(ns, 4)
    ns.kubectl("scale", "cjob", NAME, "--replicas=3")
    finish(ns, regrouped(ns, 3, without=members[3:]), newcomers=1)
    assert not ns.events(NAME, "Verdict")


@pytest.mark.alone
def test_the_others_go_on_when_a_node_stops(ns):
    ns.apply(loops.manifest())
    first = start(ns, 4)
    sharded = {pod["spec"]["nodeName"]: name_of(pod) for pod in loops.training(ns)}
    assert len(sharded) == 2
    node = first[0]["node"]
    lost = [pod for pod in first if pod["node"] == node]
    # No pod of this job is left to say what happened.
    lonely, evict = job("lonely", "count", pods=1), {"operator": "Exists", "effect": "NoExecute"}
    lonely["spec"]["template"]["spec"].update(
        nodeName=node,
        terminationGracePeriodSeconds=1,
        tolerations=[{**evict, "tolerationSeconds": 1}],
    )
    ns.apply(lonely)
    ns.wait("lonely", "Running")
    kube.run("docker", "kill", node)
    try:
        members = regrouped(ns, 4, without=lost)
        assert node not in {pod["node"] for pod in members}
        assert {name_of(pod) for pod in ns.pods(NAME, "Running")} == {
            pod["name"] for pod in members
        }
        finish(ns, members, newcomers=len(lost))
        logs = loops.finish(ns, loops.training(ns, without=[sharded[node]]))
        assert any("from memory" in log and "as rank 0 of 1" in log for log in logs), logs
        names_it = re.compile(rf"{node}\b").search
        assert any(map(names_it, ns.events(NAME, "Verdict")))
        assert names_it(
            kube.condition({"status": ns.wait("lonely", "Failed")}, "Failed")["message"]
        )
    finally:
        kube.run("docker", "start", node)
        kube.run("kubectl", "wait", "--for=condition=Ready", f"node/{node}", "--timeout=180s")
