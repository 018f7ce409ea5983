"""Flower's legacy gRPC path: python -m training_benchmark.legacy DIRECTORY PORT [SITE]"""

import sys
from pathlib import Path

import flwr


def run_client(directory, address, site):
    """Run the client for `site`, once standard input is closed."""
    import torch

    from training_benchmark import task

    names = list(task.make_initial_state())

    class Client(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            state, row_count = task.train_epoch(
                dict(zip(names, map(torch.tensor, parameters), strict=True)), directory, site
            )
            return [tensor.numpy() for tensor in state.values()], row_count, {}

    # The client does not retry its connection, so block here, after the imports, until the server is listening.
    sys.stdin.readline()
    ca_certificate = (directory / "ca.pem").read_bytes()
    flwr.client.start_client(
        server_address=address, client=Client().to_client(), root_certificates=ca_certificate, insecure=False
    )


def run_server(directory, address):
    """Run the FedAvg server."""
    from training_benchmark import task

    settings, pem = task.read_settings(directory), (directory / "server.pem").read_bytes()
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=settings["sites"],
        min_available_clients=settings["sites"],
        initial_parameters=flwr.common.ndarrays_to_parameters(
            [tensor.numpy() for tensor in task.make_initial_state().values()]
        ),
        evaluate_fn=lambda round_number, arrays, config: task.save_if_last_round(directory, round_number, arrays),
    )
    flwr.server.start_server(
        server_address=address,
        config=flwr.server.ServerConfig(num_rounds=settings["rounds"]),
        strategy=strategy,
        certificates=((directory / "ca.pem").read_bytes(), pem, pem),
    )


if __name__ == "__main__":
    directory, port, *site = sys.argv[1:]
    (run_client if site else run_server)(Path(directory), f"127.0.0.1:{port}", *site)
