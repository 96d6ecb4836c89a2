"""Jobs that train with FSDP2 and `Loop`."""

import re

import kube
from kube import job, name_of, trainer, until

NAME = "sharded"


def manifest(*arguments):
    """The minimum is lowered later, or a pod that is slow to start would miss the first epoch."""
    made = job(NAME, "sharded", *arguments, minPods=2, providePythonPackage=True)
    trainer(made)["image"] = f"paceline-torch:{kube.VERSION}"
    return made


def training(ns, without=()):
    """The job's two pods, once they have made a few steps together."""

    def have_stepped():
        pods = [pod for pod in ns.pods(NAME, "Running") if name_of(pod) not in without]
        logs = [ns.log(name_of(pod)) for pod in pods]
        return len(pods) == 2 and all(re.search(r"(.* of 2\n){3}$", log) for log in logs) and pods

    pods = until(have_stepped)
    ns.patch(NAME, minPods=1)
    until(lambda: ns.get("job", NAME)["metadata"]["annotations"]["paceline.dev/min-pods"] == "1")
    return pods


def steps(log):
    return [int(step) for step in re.findall(r"^step (\d+) as", log, re.MULTILINE)]


def finish(ns, pods):
    ns.release(NAME)
    assert ns.wait(NAME, "Complete")["restarts"] == 0
    logs = [ns.log(name_of(pod)) for pod in pods]
    assert all("the weights are those of one process" in log for log in logs), logs
    return logs
