"""Jobs that get back to their full size and speed, or say why they cannot."""

import re

import stepping
from kube import condition, job, name_of, trainer, until
from stepping import NAME

FAILURES = "batch.kubernetes.io/job-index-failure-count"


def test_spares_take_the_places_of_a_straggler_and_of_an_evicted_pod(ns):
    first = stepping.start(ns, spares=1)
    spare = name_of(stepping.spare(ns, first))
    assert ns.log(spare) == ""
    slow = stepping.slow_down(ns, first)
    [stays] = (pod for pod in first if pod != slow)
    second = stepping.whole(ns, 2, spares=1, without=slow["name"])
    assert {pod["name"]: pod["ranks"] for pod in second} == {
        stays["name"]: stays["ranks"],
        spare: slow["ranks"],
    }
    assert f"pod {slow['name']} on {slow['node']}" in ns.events(NAME, "StragglerSwapped")[0]
    assert slow["node"] in until(lambda: ns.events(NAME, "SwapHelped"))[0]
    assert ns.get("job", NAME)["metadata"]["annotations"]["paceline.dev/slow-nodes"] == slow["node"]
    made = [step for step, _, _ in stepping.steps(ns, stays["name"])]
    assert made == list(range(len(made)))

    until(lambda: ns.evict(stays["name"]))
    stepping.whole(ns, 2, spares=1, without=stays["name"])
    assert {pod["metadata"]["annotations"][FAILURES] for pod in ns.pods(NAME)} == {"0"}
    ns.release(NAME)
    assert ns.wait(NAME, "Complete")["restarts"] == 0
    assert not ns.events(NAME, "Verdict")
    until(lambda: condition(ns.get("job", NAME), "Complete"))


def test_an_eviction_uses_no_restart_and_waits_for_no_back_off(ns):
    ns.apply(job("fixed", "count", maxRestarts=1))
    ns.wait_for_log("fixed", "counting", count=2)
    stays = name_of(ns.pods("fixed")[0])
    for starts in 2, 3:
        until(lambda: ns.evict(name_of(ns.pods("fixed")[1])))
        until(lambda starts=starts: ns.log(stays).count("counting as rank 0 of 2") == starts)
    # The Job controller's delay follows from this count.
    assert ns.pods("fixed")[1]["metadata"]["annotations"][FAILURES] == "0"
    ns.release("fixed")
    assert ns.wait("fixed", "Complete")["restarts"] == 0


def test_a_crash_loop_backs_off_says_until_when_and_ends_its_job(ns):
    made = job("unready", "once", pods=1, minPods=1)
    fetch = {"name": "fetch", "image": trainer(made)["image"], "command": ["false"]}
    made["spec"]["template"]["spec"]["initContainers"] = [fetch]
    ns.apply(made)
    told = r"fetch exited with status 1; the replacement of pod \S+ is due at 20\S+Z, after failure"
    until(lambda: re.search(told, ns.ready("unready").get("message", "")))
    failed = condition({"status": ns.wait("unready", "Failed")}, "Failed")
    assert re.match("4 pods in a row failed .* fetch exited with status 1", failed["message"])
    until(lambda: condition(ns.get("job", "unready"), "Failed"))


def test_a_running_job_says_why_a_pod_is_missing(ns):
    ns.kubectl("create", "quota", "small", "--hard=pods=1")
    until(lambda: ns.get("quota", "small")["status"])
    ns.apply(job("short", "count", pods=1, minPods=1))
    ns.wait("short", "Running")
    ns.patch("short", pods=2)
    until(lambda: re.search("1 pod is missing: .*exceeded quota", ns.ready("short")["message"]))
    assert ns.ready("short")["status"] == "True"
    ns.release("short")
    ns.wait("short", "Complete")
    until(lambda: condition(ns.get("job", "short"), "Complete"))
    assert name_of(ns.pods("short")[0]) == ns.status("short")["pods"][0]["name"]
