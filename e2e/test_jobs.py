"""Jobs that work."""

import json
import re
import subprocess

import kube
from kube import condition, job, name_of, sample, trainer, until


def test_the_digits_sample_spans_nodes_and_leaves_no_pod_running(ns):
    ns.apply(sample("digits"))
    status = ns.wait("digits", "Complete")
    assert float(re.search(r"accuracy: (.*)%", ns.logs("digits"))[1]) >= 95
    pods = ns.pods("digits")
    assert [pod["status"]["phase"] for pod in pods] == ["Succeeded"] * 4
    assert [(p["name"], p["node"], p["ranks"]) for p in status["pods"]] == [
        (name_of(pod), pod["spec"]["nodeName"], [rank]) for rank, pod in enumerate(pods)
    ]
    assert len({pod["node"] for pod in status["pods"]}) == 2
    assert condition({"status": status}, "Complete")["status"] == "True"
    assert ns.kubectl("get", "cjobs").split()[7:12] == ["digits", "Complete", "4", "4", "1"]
    assert ns.events("digits", "EpochStarted") == ["epoch 1 has 4 ranks in 4 pods"]
    [stored] = ns.get("collectiverosters")
    zones = [member["zone"] for member in json.loads(stored["spec"]["roster"])["members"]]
    assert zones == [f"zone-of-{pod['node'].rpartition('-')[2]}" for pod in status["pods"]]


def test_named_groups_reduce_over_tcp_as_any_user_in_a_restricted_namespace(ns):
    ns.kubectl("label", "namespace", ns.name, "pod-security.kubernetes.io/enforce=restricted")
    mesh = sample("mesh")
    made = job("groups", "groups", pods=3, ranksPerPod=2, groups=mesh["spec"]["groups"])
    made["spec"]["transport"] = "TCP"
    template = mesh["spec"]["template"]["spec"]
    made["spec"]["template"]["spec"]["securityContext"] = template["securityContext"]
    trainer(made)["securityContext"] = trainer(mesh)["securityContext"]
    ns.apply(made, mesh)
    status = ns.wait("groups", "Complete")
    tensor, data = [11, 11, 1100, 1100, 110000, 110000], [10101, 101010] * 3
    assert sorted(ns.logs("groups").splitlines()) == [
        f"rank {rank} as user 1234: tensor {tensor[rank]}, data {data[rank]}" for rank in range(6)
    ]
    assert "--transport=tcp" in ns.pods("groups")[0]["spec"]["initContainers"][0]["args"]
    assert status["pods"][2]["ranks"] == [4, 5]
    assert status["pods"][2]["groups"] == {"tensor": [2, 2], "data": [0, 1]}
    ns.wait("mesh", "Complete")


def test_a_root_shell_with_curl_takes_part_beside_a_container_that_never_ends(ns):
    image, script = f"paceline-curl:{kube.VERSION}", (kube.ROOT / "examples/curl.sh").read_text()
    made = job("curl", "", container="shell")
    made["spec"]["template"]["spec"].update(
        securityContext={"runAsUser": 0},
        terminationGracePeriodSeconds=1,
        containers=[
            {"name": "logger", "image": image, "command": ["sleep", "3600"]},
            # Kubernetes reads $$ as $.
            {"name": "shell", "image": image, "command": ["sh", "-c", script.replace("$", "$$")]},
        ],
    )
    ns.apply(made)
    ns.wait_for_log("curl", r"allreduce \[2\.0, ?1\.0, ?1\.0\]", count=2)
    ns.wait("curl", "Complete")
    until(lambda: not ns.pods("curl", "Running"))
    until(lambda: condition(ns.get("job", "curl"), "Complete"))


def test_jobs_on_the_hosts_network_share_nodes_and_can_choose_an_interface(ns):
    jobs = {
        "usual": job("usual", "place", pods=3),
        "chosen": job("chosen", "place", interface="eth0"),
    }
    for made in jobs.values():
        made["spec"]["template"]["spec"]["hostNetwork"] = True
    trainer(jobs["chosen"])["env"] = [{"name": "MASTER_PORT", "value": "29611"}]
    ns.apply(*jobs.values())
    for name, size, port in ("usual", 3, 29500), ("chosen", 2, 29611):
        ns.wait(name, "Complete")
        assert ns.logs(name) == f"{size} {ns.pods(name)[0]['status']['hostIP']} {port}\n" * size


def test_a_deletion_in_the_foreground_waits_for_the_pods(ns):
    ns.apply(job("gone", "count", pods=1))
    ns.wait_for_log("gone", "counting")
    ns.kubectl("delete", "cjob", "gone", "--cascade=foreground")
    assert ns.get("pods") == []


def test_an_injected_job_completes_and_can_be_applied_again(ns):
    ns.apply(sample("injected"))
    ns.apply(sample("injected"))
    until(lambda: condition(ns.get("job", "injected"), "Complete"))
    assert "step 200/200" in ns.logs("injected")
    assert ns.events("injected", "EpochStarted") == ["epoch 1 has 4 ranks in 2 pods"]


def test_jobs_of_one_name_in_two_namespaces_stay_apart(new_namespace):
    sizes = {new_namespace(): 2, new_namespace(): 3}
    for ns, size in sizes.items():
        ns.apply(job("twin", "count", 100 * size, pods=size))
    for ns, size in sizes.items():
        ns.wait_for_log("twin", f"counting as rank . of {size}", count=size)
    for ns in sizes:
        ns.release("twin")
        ns.wait("twin", "Complete")


def test_a_pod_of_one_job_cannot_join_another(ns):
    ns.apply(job("host", "count"))
    ns.wait_for_log("host", "counting", count=2)
    members = ns.wait("host", "Running")["pods"]

    # These pods copy all that a member's spec and labels say, but for the Job that owns them.
    copied = ns.get("job", "host")["spec"]["template"]
    labels = {"job-name": "host", "paceline.dev/sidecar": "true", kube.INDEX: "0"}
    annotations = {**copied["metadata"]["annotations"], kube.INDEX: "0"}
    metadata = {"name": "stray", "labels": labels, "annotations": annotations}
    ns.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": copied["spec"]})
    other = sample("injected")
    other["metadata"] = {"name": "other", "labels": {"paceline.dev/sidecar": "true"}}
    del labels["job-name"], metadata["name"]
    other["spec"].update(completions=1, parallelism=1, template={**copied, "metadata": metadata})
    ns.apply(other)

    ns.wait_for_log("other", "counting as rank 0 of 1")
    until(lambda: "does not belong to an Indexed Job" in str(ns.get("pod", "stray")["status"]))
    ns.kubectl("delete", "pod/stray", "job/other", "--wait=false")
    ns.release("host")
    status = ns.wait("host", "Complete")
    assert (status["epoch"], status["pods"]) == (1, members)


def test_a_failed_rank_starts_again_in_its_pod_with_what_it_saved(ns):
    ns.apply(job("warm", "fail_once", maxRestarts=1))
    assert ns.wait("warm", "Complete")["restarts"] == 1
    assert len(ns.pods("warm")) == 2
    assert ns.logs("warm").count("restart 1 has [41, 42]") == 2


def test_suspend_stops_the_job_and_calls_work_through_the_grace_period(ns):
    ns.apply(job("paused", "checkpoint", ranksPerPod=2))
    ns.wait_for_log("paused", "training", count=4)
    words = ["kubectl", "--namespace", ns.name, "logs", "--follow", name_of(ns.pods("paused")[1])]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as follower:
        follower.stdout.readline()
        ns.patch("paused", suspend=True)
        assert follower.stdout.read().count("checkpoint of [0, 1, 2, 3]") == 2
    until(lambda: not ns.get("pods"))
    assert ns.wait("paused", "Suspended")["members"] == 0

    ns.patch("paused", suspend=False)
    status = ns.wait("paused", "Running")
    assert (status["members"], status["epoch"], status["restarts"]) == (2, 2, 0)
    ns.wait_for_log("paused", "training", count=4)


def test_a_job_that_is_resumed_runs_the_pods_again_that_had_finished(ns):
    ns.apply(job("late", "upload"))
    until(lambda: ns.pods("late", "Succeeded") and ns.get("job", "late")["status"].get("succeeded"))
    ns.patch("late", suspend=True)
    until(lambda: not ns.get("pods"))
    ns.patch("late", suspend=False)
    ns.wait_for_log("late", "sum 2", count=2)
    until(lambda: not ns.pods("late", "Pending"))
    ns.release("late")
    ns.wait("late", "Complete")


def test_deleting_a_job_or_its_ttl_removes_all_that_it_made(ns):
    ns.apply(job("deleted", "count"), job("expires", "once", pods=1, ttlSecondsAfterFinished=1))
    ns.wait("deleted", "Running")
    kinds = "cjobs", "collectiverosters", "jobs", "pods", "services", "secrets"
    assert list(filter(ns.get, kinds)) == ["cjobs", "collectiverosters", "jobs", "pods"]
    ns.kubectl("delete", "cjob", "deleted")
    until(lambda: not any(map(ns.get, kinds)))
    assert ns.events("expires", "Complete")
