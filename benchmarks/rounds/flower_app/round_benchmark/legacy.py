"""Flower's legacy gRPC path: legacy.py DIRECTORY PORT [SITE_NUMBER]. With SITE_NUMBER it runs a client."""

import sys
from pathlib import Path

import flwr

from round_benchmark.averaging import ShiftClient, TimedFedAvg

directory, address = Path(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
ca_certificate = (directory / "ca.pem").read_bytes()
if sys.argv[3:]:
    client = ShiftClient(int(sys.argv[3])).to_client()
    flwr.client.start_client(server_address=address, client=client, root_certificates=ca_certificate, insecure=False)
else:
    strategy, pem = TimedFedAvg(directory), (directory / "server.pem").read_bytes()
    flwr.server.start_server(
        server_address=address, config=strategy.config, strategy=strategy, certificates=(ca_certificate, pem, pem)
    )
    sys.stdin.read()  # Keep the process alive, so that run.py can read its peak memory.
