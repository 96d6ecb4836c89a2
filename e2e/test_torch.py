"""PyTorch programs and images that know nothing of Paceline."""

import re

import kube
from kube import job, trainer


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
