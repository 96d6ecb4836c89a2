"""Changes the test cluster through kubectl and helm, as a user would, and waits for the effects."""

import contextlib
import json
import os
import re
import subprocess
import time
import uuid
from pathlib import Path

import api
import yaml
from api import Refused

CONTROL_PLANE = f"{os.environ['KIND_CLUSTER_NAME']}-control-plane"
ROOT = Path(__file__).parents[1]
VERSION = yaml.safe_load((ROOT / "charts/paceline/Chart.yaml").read_text())["appVersion"]
INDEX = "batch.kubernetes.io/job-completion-index"
DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
# On two busy cores, the elastic example can take two minutes for steps that otherwise take seconds.
PATIENCE_SECONDS = 400


def run(*words, text=None):
    words = [str(word) for word in words]
    done = subprocess.run(
        words, input=text, capture_output=True, text=True, timeout=400, check=False
    )
    if done.returncode:
        raise Refused(done.stderr)
    return done.stdout


def helm(verb, *words):
    return run("helm", verb, "paceline", *words, "--namespace", "paceline-system")


def upgrade(*words):
    values = ROOT / "e2e/kind/values.yaml"
    helm("upgrade", ROOT / "charts/paceline", "--values", values, "--wait", *words)


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.5)
    return result


def sample(name):
    return yaml.safe_load((ROOT / f"manifests/examples/{name}.yaml").read_text())


def trainer(job):
    return job["spec"]["template"]["spec"]["containers"][0]


def job(name, function, *arguments, pods=2, **spec):
    """A job whose ranks call a function of `trainers.py`."""
    made = sample("digits")
    made["metadata"]["name"] = name
    made["spec"].update(pods=pods, **spec)
    template = made["spec"]["template"]["spec"]
    template["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"]["job-name"] = name[:63]
    template["volumes"] = [{"name": "tests", "configMap": {"name": "trainers"}}]
    trainer(made).update(
        command=["python3", "/tests/trainers.py", function, *map(str, arguments)],
        volumeMounts=[{"name": "tests", "mountPath": "/tests"}],
        resources={"requests": {"cpu": "10m"}},
    )
    return made


def too_deep():
    made = job("deep", "once")
    made["spec"]["template"]["deep"] = json.loads('{"a":' * 130 + "1" + "}" * 130)
    return made


def condition(thing, name):
    conditions = thing.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == name), {})


def name_of(thing):
    return thing["metadata"]["name"]


class Namespace:
    def __init__(self, name):
        self.name = name

    def kubectl(self, *words, text=None):
        return run("kubectl", "--namespace", self.name, *words, text=text)

    def tool(self, *words):
        return run(ROOT / ".venv/bin/paceline", *words, "--namespace", self.name)

    def apply(self, *things):
        return self.kubectl("apply", "--filename=-", text="\n".join(map(json.dumps, things)))

    def create(self, kind, name, **fields):
        api.request("POST", api.path(self.name, kind), json={"metadata": {"name": name}, **fields})

    def get(self, kind, name=None, *, labels="", fields=""):
        """The object of that name, or a list of those that the selectors choose."""
        path = api.path(self.name, kind)
        if name:
            return api.get(f"{path}/{name}").json()
        return api.get(path, labelSelector=labels, fieldSelector=fields).json()["items"]

    def patch(self, name, **spec):
        self.kubectl("patch", "cjob", name, "--type=merge", "--patch", json.dumps({"spec": spec}))

    def status(self, name):
        return self.get("cjob", name).get("status", {})

    def wait(self, name, state, also=lambda status: True):
        """The job's status, once it has this state. Fails at once if it ends in another."""

        def reached():
            status = self.status(name)
            if status.get("state") == state and also(status):
                return status
            assert "completionTime" not in status, status

        return until(reached)

    def pods(self, name, phase=None):
        """The job's pods by index, without those that are being deleted."""
        pods = self.get("pods", labels=f"job-name={name}")
        kept = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        kept = [pod for pod in kept if phase in (None, pod["status"]["phase"])]
        return sorted(kept, key=lambda pod: int(pod["metadata"]["labels"][INDEX]))

    def log(self, pod):
        return "".join(map(self._log, self.get("pods", fields=f"metadata.name={pod}")))

    def logs(self, name):
        return "".join(map(self._log, self.pods(name)))

    def _log(self, pod):
        """That of the container which kubectl would choose."""
        path = f"{api.path(self.name, 'pod')}/{name_of(pod)}/log"
        try:
            return api.get(path, container=pod["metadata"]["annotations"][DEFAULT_CONTAINER]).text
        except Refused:
            return ""

    def wait_for_log(self, name, pattern, count=1):
        until(lambda: len(re.findall(pattern, self.logs(name))) >= count)

    def release(self, name):
        """Lets trainers end that go on until they are told."""
        for pod in self.pods(name, "Running"):
            try:
                self.kubectl("exec", name_of(pod), "--", "touch", "/tmp/released")
            except Refused:
                until(lambda pod=pod: self.get("pod", name_of(pod))["status"]["phase"] != "Running")

    def evict(self, pod, dry_run=False):
        """Asks as `kubectl drain` does. Returns false if a disruption budget refuses."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction"
        path += "?dryRun=All" if dry_run else ""
        try:
            run("kubectl", "create", "--raw", path, "--filename=-", text=json.dumps(eviction))
        except Refused as refusal:
            assert "disruption budget" in str(refusal)
            return False
        return True

    def ready(self, name):
        return condition(self.get("cjob", name), "Ready")

    def events(self, name, reason):
        fields = f"involvedObject.name={name},reason={reason}"
        return [event["message"] for event in self.get("events", fields=fields)]

    def delete(self):
        api.request("DELETE", f"{api.path(self.name, 'namespace')}/{self.name}")

    def report(self):
        print(self.kubectl("get", "cjobs,jobs,pods,pdb", "--output=wide"))
        print(self.kubectl("get", "events", "--field-selector=reason!=Pulled,reason!=Created"))
        for each in self.get("cjobs")[:5]:
            print(yaml.safe_dump(each.get("status")))
        for pod in self.get("pods"):
            words = ["logs", name_of(pod), "--all-containers", "--tail=25", "--ignore-errors"]
            with contextlib.suppress(Refused):
                print(self.kubectl(*words, "--prefix"))


def new_namespace():
    ns = Namespace(f"test-{uuid.uuid4().hex[:8]}")
    ns.create("namespace", ns.name)
    ns.create("configmap", "trainers", data={"trainers.py": (ROOT / "e2e/trainers.py").read_text()})
    return ns


SYSTEM = Namespace("paceline-system")
_OPERATOR_LABEL = "app.kubernetes.io/name=paceline"
OPERATOR = f"--selector={_OPERATOR_LABEL}"


def operators():
    return SYSTEM.get("pods", labels=_OPERATOR_LABEL)


def from_operators(path):
    """What each replica that is ready answers."""
    ready = [pod for pod in operators() if condition(pod, "Ready").get("status") == "True"]
    pods = api.path(SYSTEM.name, "pods")
    return {
        name_of(pod): api.get(f"{pods}/{name_of(pod)}:8080/proxy{path}").text
        for pod in ready
        if "deletionTimestamp" not in pod["metadata"]
    }


def leader():
    def leaders():
        metrics = from_operators("/metrics")
        return [name for name, text in metrics.items() if "\npaceline_operator_leader 1\n" in text]

    [name] = until(leaders)
    return name


def rotate_keys():
    """Returns once the webhook has the new certificate."""

    def trusted():
        return SYSTEM.get("mutatingwebhookconfiguration", "paceline")["webhooks"][0]["clientConfig"]

    before = trusted()
    SYSTEM.kubectl("delete", "secret", "paceline-keys")
    until(lambda: trusted() != before)


def restart_operator(*flags):
    SYSTEM.kubectl("delete", "pods", OPERATOR, *flags)
    SYSTEM.kubectl("rollout", "status", "deployment/paceline")
    leader()
