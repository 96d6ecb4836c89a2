"""Usage: measure.py [costs | healing | calm]...

Start-up time and the operator's costs; how soon a job is whole again; and whether a healthy job
under load is left alone. It uses the cluster of `make cluster`, and by default measures them all.
"""

import itertools
import os
import statistics
import subprocess
import sys
import time
from datetime import datetime

import kube
import stepping
from kube import job, until

SUSPENDED_JOBS = 200
QUIET_SECONDS = 60
CALM_SECONDS = 600


def start_up(ns, name):
    ns.apply(job(name, "clock", pods=4))
    ns.wait(name, "Complete")
    pods = [map(float, line.split()) for line in ns.logs(name).splitlines()]
    started, reduced = zip(*pods, strict=True)
    return max(reduced) - max(started)


def writes():
    """As the API server counts them, from any client, to the kinds that the operator may write."""
    kinds = "collectivejobs", "collectiverosters", "jobs", "pods", "events", "secrets"
    kinds += ("mutatingwebhookconfigurations",)
    return sum(
        float(line.split()[-1])
        for line in kube.run("kubectl", "get", "--raw", "/metrics").splitlines()
        if line.startswith("apiserver_request_total{")
        and any(f'resource="{kind}"' in line for kind in kinds)
        and not any(f'verb="{verb}"' in line for verb in ("GET", "LIST", "WATCH"))
    )


def costs(ns):
    times = [start_up(ns, f"start-{trial}") for trial in range(5)]
    summary = f"median {statistics.median(times):.2f} s, worst {max(times):.2f} s"
    print(f"from the last of 4 pods running to the first allreduce: {summary}")

    ns.apply(*(job(f"idle-{n}", "once", suspend=True) for n in range(SUSPENDED_JOBS)))
    ns.apply(job("running", "count"))
    ns.wait_for_log("running", "counting", count=2)
    until(lambda: ns.kubectl("get", "cjobs").count("Suspended") == SUSPENDED_JOBS)
    # Kubernetes' own controllers and the kubelets have news of their own at first.
    time.sleep(QUIET_SECONDS / 2)
    before = writes()
    time.sleep(QUIET_SECONDS)
    print(f"writes in {QUIET_SECONDS} s, with one job running: {writes() - before:.0f}")
    peaks = "for p in $(pgrep -f ^/paceline-operator); do grep VmHWM /proc/$p/status; done"
    lines = kube.run("docker", "exec", kube.CONTROL_PLANE, "sh", "-c", peaks).splitlines()
    mebibytes = max(int(line.split()[1]) for line in lines) / 1024
    print(f"the operator's peak with {SUSPENDED_JOBS} suspended jobs: {mebibytes:.0f} MiB")


def replace_pods(ns, count, **spec):
    """The seconds to a step at full size, from each deletion and from the new pod's creation."""
    members, spares, times = stepping.start(ns, 3, **spec), spec.get("spares", 0), []
    for trial in range(count):
        lost, began = members[trial % 3]["name"], time.time()
        ns.kubectl("delete", "pod", lost, "--wait=false")
        members = stepping.whole(ns, 3, spares, without=lost)
        new = members[trial % 3]["name"]
        _, _, whole_at = stepping.steps(ns, new)[0]
        made = datetime.fromisoformat(ns.get("pod", new)["metadata"]["creationTimestamp"])
        times.append((whole_at - began, whole_at - made.timestamp()))
    ns.kubectl("delete", "cjob", stepping.NAME, "--cascade=foreground")
    return times


def step_seconds(steps):
    return statistics.median(b[2] - a[2] for a, b in itertools.pairwise(steps))


def healing(ns):
    times = " ".join(f"{whole:.1f}" for whole, _ in replace_pods(ns, 10, spares=1))
    print(f"from a deletion to a step at full size, with a spare: {times} s")
    times = " ".join(f"{a:.1f} ({b:.1f})" for a, b in replace_pods(ns, 10, minPods=3))
    print(f"without (and from the whole second of the new pod's creation): {times} s")

    members = stepping.start(ns, 3, spares=1)
    time.sleep(10)
    slow, began = stepping.slow_down(ns, members), time.time()
    new = stepping.whole(ns, 3, 1, without=slow["name"])[slow["index"]]["name"]
    [verdict] = until(lambda: ns.events(stepping.NAME, "SwapHelped"))
    swapped = stepping.steps(ns, new)[0][2]
    steps = stepping.steps(ns, next(pod["name"] for pod in members if pod != slow))
    spans = (0, began), (began, swapped), (swapped, time.time())
    lengths = [step_seconds([step for step in steps if a < step[2] < b]) for a, b in spans]
    print(f"a pod at half speed was replaced after {swapped - began:.0f} s; {verdict}")
    print("a step took {:.3f} s before, {:.3f} s meanwhile and {:.3f} s after".format(*lengths))


def calm(ns):
    """Twice as many busy processes as cores compete with the job, for 20 s out of every 30."""
    stepping.start(ns, 3, spares=1)
    end = time.monotonic() + CALM_SECONDS
    while time.monotonic() < end:
        busy = ["timeout", "20", "sh", "-c", "while :; do :; done"]
        for process in [subprocess.Popen(busy) for _ in range(2 * os.cpu_count())]:
            process.wait()
        time.sleep(10)
    swaps = len(ns.events(stepping.NAME, "StragglerSwapped"))
    epoch = ns.status(stepping.NAME)["epoch"]
    print(f"in {CALM_SECONDS} s under load, {swaps} pods were swapped; the job is in epoch {epoch}")


def main():
    for name in sys.argv[1:] or ["costs", "healing", "calm"]:
        ns = kube.new_namespace()
        try:
            globals()[name](ns)
        finally:
            ns.delete()


if __name__ == "__main__":
    main()
