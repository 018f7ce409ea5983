"""A minimal FHIR server for the demo, which supports only paged and counted Patient searches."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

_PAGE_SIZE = 250


@contextmanager
def serve_fhir_patients(patients: list[dict[str, Any]]) -> Iterator[str]:
    """Serve `patients` on a free loopback port, and yield the server's base URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            status, resource = _search_patients(base_url, self.path, patients)
            self.send_response(status)
            self.send_header("content-type", "application/fhir+json")
            self.end_headers()
            self.wfile.write(json.dumps(resource).encode())

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        base_url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield base_url
        finally:
            server.shutdown()


def _search_patients(base_url: str, path: str, patients: list[dict[str, Any]]) -> tuple[int, dict[str, Any]]:
    url = urlsplit(path)
    query = dict(parse_qsl(url.query))
    offset = query.get("_offset", "0")
    if url.path != "/Patient" or query.keys() - {"_count", "_offset", "_summary"} or not offset.isdecimal():
        issue = {"severity": "error", "code": "not-supported", "diagnostics": "the demo only lists Patients"}
        return 400, {"resourceType": "OperationOutcome", "issue": [issue]}
    links = [{"relation": "self", "url": base_url + path}]
    bundle = {"resourceType": "Bundle", "type": "searchset", "total": len(patients), "link": links}
    if query.get("_summary") == "count":
        return 200, bundle
    end = int(offset) + _PAGE_SIZE
    if end < len(patients):
        links.append({"relation": "next", "url": f"{base_url}/Patient?_offset={end}"})
    page = patients[int(offset) : end]
    return 200, bundle | {"entry": [{"resource": patient, "search": {"mode": "match"}} for patient in page]}
