"""JobSet, Kubeflow Trainer, Kueue and Volcano. Their controllers do not run here, so each test
makes and reads the objects as that controller's source does."""

import copy
import json
import re

import kube
import yaml
from kube import condition, job, trainer, until

JOBSETS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {
        "name": "jobsets.jobset.x-k8s.io",
        "annotations": {"api-approved.kubernetes.io": "unapproved, only for tests"},
    },
    "spec": {
        "group": "jobset.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "JobSet", "plural": "jobsets"},
        "versions": [
            {
                "name": "v1alpha2",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


def jobs_of_set(ns, name, replicated_jobs):
    """Creates the JobSet, and returns the Jobs that its controller would."""
    ns.kubectl("apply", "--server-side", "--filename=-", text=json.dumps(JOBSETS))
    ns.kubectl("wait", "--for=condition=Established", "crd/jobsets.jobset.x-k8s.io")
    head = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"}
    ns.apply({**head, "metadata": {"name": name}, "spec": {"replicatedJobs": replicated_jobs}})
    uid = ns.get("jobset", name)["metadata"]["uid"]
    jobs = []
    for replicated in replicated_jobs:
        for index in range(replicated.get("replicas", 1)):
            made = {
                "apiVersion": "batch/v1",
                "kind": "Job",
                **copy.deepcopy(replicated["template"]),
            }
            marks = {"jobset-name": name, "jobset-uid": uid, "restart-attempt": "0"}
            marks |= {"replicatedjob-name": replicated["name"], "job-index": str(index)}
            made["metadata"]["labels"] |= {f"jobset.sigs.k8s.io/{k}": v for k, v in marks.items()}
            made["metadata"]["name"] = f"{name}-{replicated['name']}-{index}"
            made["metadata"]["ownerReferences"] = [
                {**head, "name": name, "uid": uid, "controller": True}
            ]
            made["spec"]["completionMode"] = "Indexed"
            made["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure"
            jobs.append(made)
    return jobs


def replicated_job(name, replicas, pods, *call):
    spec = {"completions": pods, "parallelism": pods, "backoffLimit": 0}
    spec["template"] = job(name, *call)["spec"]["template"]
    template = {"metadata": {"labels": {"paceline.dev/inject": "true"}}, "spec": spec}
    return {"name": name, "replicas": replicas, "template": template}


def test_the_jobs_of_a_jobset_form_one_world_and_the_training_runtime_makes_one(ns):
    parts = [replicated_job("head", 1, 2, "count"), replicated_job("rest", 2, 1, "count")]
    # The Job with the first ranks comes last.
    ns.apply(*reversed(jobs_of_set(ns, "set", parts)))
    ranks = {"set-head-0": [0, 1], "set-rest-0": [2], "set-rest-1": [3]}
    for name, own in ranks.items():
        ns.wait_for_log(name, "counting", count=len(own))
        assert ns.logs(name).splitlines() == [f"counting as rank {rank} of 4" for rank in own]
    assert ns.events("set-head-0", "EpochStarted") == ["epoch 1 has 4 ranks in 4 pods"]
    ns.release("set-rest-1")
    until(lambda: all(condition(ns.get("job", name), "Complete") for name in ranks))

    runtime = yaml.safe_load((kube.ROOT / "manifests/kubeflow/runtime.yaml").read_text())
    [node] = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    node["template"]["spec"].update(completions=2, parallelism=2)
    trainer(node["template"]).update(
        image=f"paceline-examples:{kube.VERSION}",
        command=[
            "sh",
            "-c",
            "python3 -c 'import paceline; print(paceline.connect().allreduce(3))'",
        ],
    )
    ns.apply(*jobs_of_set(ns, "train", [node]))
    until(lambda: condition(ns.get("job", "train-node-0"), "Complete"))
    assert ns.logs("train-node-0") == "6\n" * 2


def test_the_workers_of_the_torchruns_of_a_jobset_are_the_ranks_of_one_world(ns):
    part = replicated_job("node", 2, 1, "torch_sum")
    settings = {"ranks-per-pod": "2", "replace-gloo": "true", "provide-python-package": "true"}
    part["template"]["metadata"]["annotations"] = {
        f"paceline.dev/{name}": value for name, value in settings.items()
    }
    torchrun = "torchrun --nnodes=2 --nproc-per-node=2 --rdzv-backend=c10d"
    torchrun += " --rdzv-endpoint=run-node-0-0.run:29400 /tests/trainers.py torch_sum"
    trainer(part["template"]).update(
        image=f"paceline-torch:{kube.VERSION}", command=torchrun.split()
    )
    ns.apply(*jobs_of_set(ns, "run", [part]))
    for name, ranks in {"run-node-0": ["0", "1"], "run-node-1": ["2", "3"]}.items():
        until(lambda name=name: condition(ns.get("job", name), "Complete"))
        assert sorted(re.findall(r"rank (\d) of 4 has 1111", ns.logs(name))) == ranks
    assert ns.events("run-node-0", "EpochStarted") == ["epoch 1 has 4 ranks in 2 pods"]


def test_queues_and_schedulers_find_their_labels_and_annotations_on_the_job(ns):
    kueue, gang = "kueue.x-k8s.io", "scheduling.volcano.sh/group-min-member"
    made = job("queued", "once", pods=4, minPods=2, suspend=True)
    made["metadata"]["labels"] = {"team": "wrong", "old": "yes"}
    made["metadata"]["annotations"] = {f"{kueue}/job-min-parallelism": "3"}
    made["spec"]["template"]["spec"]["schedulerName"] = "volcano"
    ns.apply(made)
    ns.wait("queued", "Suspended")
    annotations = ns.get("job", "queued")["metadata"]["annotations"]
    assert annotations[gang] == "2"
    assert annotations[f"{kueue}/job-completions-equal-parallelism"] == "true"
    assert not any(key.startswith("kubectl") for key in annotations)

    # Kueue admits a part of the job.
    ns.kubectl(
        "patch", "job", "queued", "--patch", '{"spec": {"completions": 3, "parallelism": 3}}'
    )
    ns.kubectl("label", "job", "queued", "theirs=yes")
    made["metadata"]["labels"] = {"team": "right"}
    made["metadata"]["annotations"][f"{kueue}/podset-preferred-topology"] = "rack"
    ns.apply(made)
    until(lambda: ns.get("job", "queued")["metadata"]["labels"]["team"] == "right")
    child = ns.get("job", "queued")
    assert {"old", "theirs"} & set(child["metadata"]["labels"]) == {"theirs"}
    assert child["metadata"]["annotations"][f"{kueue}/podset-preferred-topology"] == "rack"
    assert child["spec"]["parallelism"] == 3
    ns.patch("queued", pods=5)
    until(lambda: ns.get("job", "queued")["spec"]["parallelism"] == 5)


def test_a_queue_that_forbids_resizing_stops_neither_the_status_nor_the_end_of_the_job(ns):
    """As Kueue's webhook does while a Job runs that it may have admitted in part."""
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": ns.name}}
    jobs = {"apiGroups": ["batch"], "apiVersions": ["v1"], "resources": ["jobs"]}
    rule = {
        "matchConstraints": {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name}},
            "resourceRules": [{**jobs, "operations": ["UPDATE"]}],
        },
        "validations": [{"expression": "object.spec.parallelism == oldObject.spec.parallelism"}],
    }
    binding = {"policyName": ns.name, "validationActions": ["Deny"]}
    ns.apply(
        {**head, "kind": "ValidatingAdmissionPolicy", "spec": rule},
        {**head, "kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    )
    # The spare is never created, and would keep the Job open.
    ns.kubectl("create", "quota", "small", "--hard=pods=1")
    until(lambda: ns.get("quota", "small")["status"])
    ns.apply(job("held", "count", pods=1, minPods=1, spares=1))
    ns.wait("held", "Running")

    def is_in_force():
        resize = '{"spec": {"completions": 5, "parallelism": 5}}'
        try:
            ns.kubectl("patch", "job", "held", "--dry-run=server", "--patch", resize)
        except kube.Refused as refusal:
            return "ValidatingAdmissionPolicy" in str(refusal)
        return False

    until(is_in_force)
    ns.patch("held", pods=2)
    assert "parallelism" in until(lambda: ns.events("held", "ChangeRefused"))[0]
    ns.release("held")
    ns.wait("held", "Complete")
    until(lambda: condition(ns.get("job", "held"), "Failed"))
