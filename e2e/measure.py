"""Start-up time, and the operator's memory and writes, in the cluster of `make cluster`."""

import statistics
import time

import kube
from kube import job, until

SUSPENDED_JOBS = 200
QUIET_SECONDS = 60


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


def main():
    ns = kube.new_namespace()
    try:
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
    finally:
        ns.delete()


if __name__ == "__main__":
    main()
