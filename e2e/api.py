"""The test cluster's API server, for polling and setting up. Each kubectl costs 0.1 s of a core."""

import base64
import functools
import os
import ssl
import tempfile
from pathlib import Path

import httpx
import yaml

# These tests uninstall things and stop nodes, so they must never meet the user's own cluster.
assert "paceline-e2e" in os.environ.get("KUBECONFIG", ""), "run `make test-kind`"

_CORE, _OURS = "/api/v1/namespaces/{}", "/apis/paceline.dev/v1alpha1/namespaces/{}"
_PATHS = {
    "cjob": f"{_OURS}/collectivejobs",
    "collectiveroster": f"{_OURS}/collectiverosters",
    "collectivetrace": f"{_OURS}/collectivetraces",
    "configmap": f"{_CORE}/configmaps",
    "event": f"{_CORE}/events",
    "job": "/apis/batch/v1/namespaces/{}/jobs",
    "jobset": "/apis/jobset.x-k8s.io/v1alpha2/namespaces/{}/jobsets",
    "mutatingwebhookconfiguration": (
        "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
    ),
    "namespace": "/api/v1/namespaces",
    "node": "/api/v1/nodes",
    "pdb": "/apis/policy/v1/namespaces/{}/poddisruptionbudgets",
    "pod": f"{_CORE}/pods",
    "quota": f"{_CORE}/resourcequotas",
    "secret": f"{_CORE}/secrets",
    "service": f"{_CORE}/services",
}


class Refused(Exception):
    """A command or a request has failed, with this message."""


def path(namespace, kind):
    """`kind` is singular or plural, as for kubectl."""
    return _PATHS[kind.removesuffix("s")].format(namespace)


def get(path, **parameters):
    return request("GET", path, params=parameters)


def request(method, path, **options):
    try:
        reply = _client().request(method, path, **options)
    except httpx.TransportError as error:
        raise Refused(repr(error)) from error
    if not reply.is_success:
        raise Refused(reply.text)
    return reply


@functools.cache
def _client():
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
    context = ssl.create_default_context(cadata=authority)
    with tempfile.NamedTemporaryFile(buffering=0) as chain:
        for name in "client-certificate-data", "client-key-data":
            chain.write(base64.b64decode(user[name]))
        context.load_cert_chain(chain.name)
    return httpx.Client(base_url=cluster["server"], verify=context, trust_env=False, timeout=60)
