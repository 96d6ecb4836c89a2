"""Requests that are made from the OpenAPI document, sound and unsound, against a real sidecar."""

import os
import socket
import socketserver
import threading
from selectors import EVENT_READ, DefaultSelector

from jobs import on_ranks
from test_http import connect, post, request, value

EXAMPLES = int(os.environ.get("EXAMPLES", "15"))


class Bridge(socketserver.BaseRequestHandler):
    """schemathesis speaks TCP."""

    def handle(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connect() as unix, DefaultSelector() as selector:
            selector.register(unix, EVENT_READ, self.request)
            selector.register(self.request, EVENT_READ, unix)
            while data := (ready := selector.select()[0][0]).fileobj.recv(1 << 16):
                ready.data.sendall(data)


@on_ranks((1, 1))
def test_every_answer_is_one_that_the_document_describes(comm):
    import hypothesis
    import schemathesis
    from schemathesis.specs.openapi import checks

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Bridge)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    schema = schemathesis.openapi.from_dict(value(request("GET", "/openapi.json")))
    conformance = [
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_headers_conformance,
        checks.response_schema_conformance,
    ]
    answered = set()

    def send(case, group):
        if isinstance(case.path_parameters, dict) and group:
            case.path_parameters["group"] = group
        # A receive that nobody answers would wait for as long as it is told.
        if "recv" in case.path or "send" in case.path:
            case.query = dict(case.query or {})
            case.query["timeout"] = 0.02
        response = case.call(base_url=f"http://127.0.0.1:{server.server_address[1]}")
        assert response.status_code < 500 or response.status_code == 504, response.text
        case.validate_response(response, checks=conformance)
        if response.status_code == 504:
            value(post("regroup?timeout=60"))
        if response.status_code < 300:
            answered.add(case.path)

    operations = [each.ok() for each in schema.get_all_operations()]
    settings = hypothesis.settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    groups = hypothesis.strategies.sampled_from(["world"] * 7 + [None])
    for operation in operations:
        # Where any text is a sound request, none can be made unsound.
        can_be_wrong = "{group}" in operation.path and not operation.path.endswith("/close")
        modes = list(schemathesis.GenerationMode)[: 1 + can_be_wrong]
        for mode in modes:
            cases = operation.as_strategy(generation_mode=mode)
            settings(hypothesis.given(cases, groups)(send))()
    assert len(answered) > len(operations) / 2, answered
