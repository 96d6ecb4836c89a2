"""Jobs that make steps of a known length with `Training`."""

import re

import kube
from kube import job, until

NAME = "steps"


def start(ns, pods=2, **spec):
    """Returns once all pods have started, spread evenly over the nodes."""
    made = job(NAME, "steps", pods=pods, **spec)
    [spread] = made["spec"]["template"]["spec"]["topologySpreadConstraints"]
    spread.update(whenUnsatisfiable="DoNotSchedule", nodeTaintsPolicy="Honor")
    ns.apply(made)
    return whole(ns, pods, spec.get("spares", 0))


def steps(ns, pod):
    """The number, the world's size and the time of each step that the pod has made."""
    found = re.findall(r"^step (\d+) as rank \d+ of (\d+) at (\S+)$", ns.log(pod), re.MULTILINE)
    return [(int(step), int(size), float(time)) for step, size, time in found]


def whole(ns, size, spares=0, without=None):
    """The members, once all of them have made a step and the spares are ready."""

    def is_whole(status):
        names = [pod["name"] for pod in status["pods"]]
        return (status["members"], status.get("spares", 0)) == (
            size,
            spares,
        ) and without not in names

    members = ns.wait(NAME, "Running", is_whole)["pods"][:size]
    until(lambda: all(steps(ns, pod["name"]) for pod in members))
    return members


def spare(ns, members):
    names = [pod["name"] for pod in members]
    [pod] = (pod for pod in ns.pods(NAME, "Running") if kube.name_of(pod) not in names)
    return pod


def slow_down(ns, members):
    """Halves the speed of a member that is not on the spare's node, and returns that member."""
    node = spare(ns, members)["spec"]["nodeName"]
    slow = next(pod for pod in members if pod["node"] != node)
    ns.kubectl("exec", slow["name"], "--", "touch", "/tmp/slow")
    return slow
