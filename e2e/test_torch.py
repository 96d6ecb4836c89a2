"""PyTorch programs, in an image that knows nothing of Paceline."""

import re
import subprocess

import kube
import loops
from kube import job, name_of, trainer, until


def test_an_unmodified_ddp_script_trains_in_an_image_without_the_package(ns):
    ns.kubectl("create", "configmap", "script", f"--from-file={kube.ROOT}/examples/ddp.py")
    made = job("ddp", "", replaceGloo=True, providePythonPackage=True)
    made["spec"]["template"]["spec"]["volumes"][0]["configMap"]["name"] = "script"
    trainer(made).update(
        image=f"paceline-torch:{kube.VERSION}", command=["python3", "/tests/ddp.py"]
    )
    ns.apply(made)
    ns.wait("ddp", "Complete")
    logs = ns.logs("ddp")
    first, second = re.findall(r"weights sum to (.*); held-out accuracy: (.*)%", logs)
    assert first == second and float(first[1]) >= 95
    assert '"gloo" groups run on Paceline' in logs


def test_a_loop_loses_no_step_when_a_pod_is_deleted_or_its_job_suspended(ns):
    made, node = (
        loops.manifest("/shared/checkpoints"),
        kube.CONTROL_PLANE.replace("control-plane", "worker"),
    )
    folder = f"/var/tmp/{ns.name}"
    kube.run("docker", "exec", node, "mkdir", "--mode=777", folder)
    made["spec"]["template"]["spec"]["nodeName"] = node
    made["spec"]["template"]["spec"]["volumes"].append(
        {"name": "shared", "hostPath": {"path": folder}}
    )
    trainer(made)["volumeMounts"].append({"name": "shared", "mountPath": "/shared"})
    ns.apply(made)
    first, second = map(name_of, loops.training(ns))
    ns.kubectl("delete", "pod", first, "--wait=false")
    loops.training(ns, without=[first])

    words = ["kubectl", "--namespace", ns.name, "logs", "--follow", second]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as following:
        start = following.stdout.readline()
        ns.patch(loops.NAME, suspend=True, minPods=2)
        log = start + following.stdout.read()
    made_before = loops.steps(log)
    assert made_before == list(range(len(made_before))), log
    until(lambda: not ns.get("pods"))
    ns.patch(loops.NAME, suspend=False)
    logs = loops.finish(ns, loops.training(ns))
    assert f"resuming after step {len(made_before)}, from /shared/" in logs[0], (log, logs)
