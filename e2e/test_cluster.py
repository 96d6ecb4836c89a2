"""What a platform team does to a cluster, and the rules that it sets."""

import json
import re

import kube
import loops
import pytest
from kube import SYSTEM, condition, job, name_of, sample, trainer, until

HOLDER = "paceline.dev/holds-state"


@pytest.mark.alone
def test_a_loop_trains_through_a_forced_upgrade_a_rotation_and_a_drain_of_all_nodes(ns):
    ns.apply(loops.manifest(), job("deaf", "count", pods=1))
    pods = loops.training(ns)
    # Without this annotation, its sidecar knows only the first key, as those of 0.1.0 do.
    [deaf] = ns.wait("deaf", "Running")["pods"]
    ns.kubectl("annotate", "pod", deaf["name"], "paceline.dev/coordinator-")

    keys = SYSTEM.get("secret", "paceline-keys")["data"]
    kube.upgrade("--force-replace", "--server-side=false")
    kube.restart_operator()
    assert SYSTEM.get("secret", "paceline-keys")["data"] == keys
    # Release 0.1.0 has left its keys in the chart's Secret.
    SYSTEM.kubectl("patch", "secret", "paceline", "--patch", json.dumps({"data": keys}))
    SYSTEM.kubectl("delete", "secret", "paceline-keys")
    until(lambda: "paceline.dev/moved-to" in SYSTEM.kubectl("describe", "secret", "paceline"))
    assert SYSTEM.get("secret", "paceline-keys")["data"] == keys
    kube.rotate_keys()
    assert not set(SYSTEM.get("secret", "paceline-keys")["data"].values()) & set(keys.values())

    for node in map(name_of, SYSTEM.get("nodes", labels="!node-role.kubernetes.io/control-plane")):
        evicted = [name_of(pod) for pod in pods if pod["spec"]["nodeName"] == node]
        only = f"--pod-selector=job-name={loops.NAME}"
        try:
            kube.run("kubectl", "drain", node, "--delete-emptydir-data", only, "--timeout=180s")
        finally:
            kube.run("kubectl", "uncordon", node)
        # The next drain does not wait for the job, which must hold it off by itself.
        pods = until(
            lambda: (
                len(now := ns.pods(loops.NAME)) == 2
                and all("nodeName" in p["spec"] for p in now)
                and now
            )
        )
        assert not set(evicted) & set(map(name_of, pods))
    logs = loops.finish(ns, loops.training(ns))
    assert any("from memory" in log for log in logs), logs

    ns.wait("deaf", "Disconnected")
    assert ns.ready("deaf")["status"] == "False" and deaf["name"] in ns.ready("deaf")["message"]
    assert "may have been replaced" in ns.kubectl("logs", deaf["name"], "--container=paceline")
    ns.apply(sample("injected"))


def test_a_job_that_could_not_survive_an_eviction_refuses_it_until_it_is_told_not_to(ns):
    ns.apply(job("rigid", "count", pods=1))
    [pod] = map(name_of, until(lambda: ns.get("pods", labels=HOLDER)))
    until(lambda: not ns.evict(pod, dry_run=True))
    ns.kubectl("delete", "pdb", "--all")
    ns.kubectl("annotate", "pod", pod, "touched=yes")
    until(lambda: ns.get("pdb"))
    ns.patch("rigid", disruptionBudget=False)
    until(lambda: ns.evict(pod))
    ns.wait("rigid", "Failed")


def test_ranks_get_their_pods_grace_to_save_and_other_containers_time_to_flush(ns):
    made = job("flush", "once", pods=1)
    flush = {"name": "flush", "image": trainer(made)["image"]}
    made["spec"]["template"]["spec"]["containers"].append(
        {**flush, "command": ["sh", "-c", "sleep 30; echo flushed"]}
    )
    ns.apply(made, job("late", "save_late", graceSeconds=1))
    ns.wait("late", "Failed")
    assert "saved" in ns.logs("late")
    [pod] = ns.wait("flush", "Complete")["pods"]
    assert ns.kubectl("logs", pod["name"], "--container=flush") == "flushed\n"


def test_a_guaranteed_pod_stays_so_passes_a_quota_and_is_refused_a_save_that_would_kill_it(ns):
    ns.kubectl("create", "quota", "limits", "--hard=limits.cpu=8,limits.memory=8Gi")
    until(lambda: ns.get("quota", "limits")["status"])
    limits = {"limits": {"cpu": "500m", "memory": "256Mi"}}
    settings = {"peerTimeoutSeconds": 20, "lanes": 2, "socketBufferBytes": 1 << 20}
    usual, tight = job("usual", "hoard", pods=1, **settings), sample("injected")
    tight["metadata"]["annotations"] = {
        "paceline.dev/sidecar-resources": "limits: {cpu: 200m, memory: 256Mi}"
    }
    tight["spec"].update(completions=1, parallelism=1, template=usual["spec"]["template"])
    trainer(usual)["resources"] = limits
    ns.apply(usual)
    ns.wait("usual", "Complete")
    ns.apply(tight)
    until(lambda: condition(ns.get("job", "injected"), "Complete"))
    assert "kept 40000000 bytes 6 times" in ns.logs("usual")
    assert re.search("40000000 bytes 3 times; .*memory limit of 268435456", ns.logs("injected"))
    assert [pod["status"]["qosClass"] for pod in ns.get("pods")] == ["Guaranteed"] * 2
    [sidecar] = ns.pods("usual")[0]["spec"]["initContainers"]
    assert sidecar["resources"]["requests"]["memory"] == "768Mi"
    assert {"--peer-timeout=20", "--lanes=2", "--socket-buffer=1048576"} <= set(sidecar["args"])
