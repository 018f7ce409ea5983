"""Flower's implementation of the averaging rounds."""

import json
import time

import flwr
import numpy as np


class ShiftClient(flwr.client.NumPyClient):
    """Adds `site_number / 1000` to the weights."""

    def __init__(self, site_number):
        self.site_number = site_number

    def fit(self, parameters, config):
        return [parameters[0] + np.float32(self.site_number / 1000)], 1, {}


class TimedFedAvg(flwr.server.strategy.FedAvg):
    """FedAvg that reads settings.json in `directory`, and writes the rounds' end times to result.json there."""

    def __init__(self, directory):
        settings = json.loads((directory / "settings.json").read_text())
        weights = np.random.default_rng(0).uniform(-1, 1, settings["floats"]).astype(np.float32)
        super().__init__(
            fraction_evaluate=0,
            min_fit_clients=settings["nodes"],
            min_available_clients=settings["nodes"],
            initial_parameters=flwr.common.ndarrays_to_parameters([weights]),
        )
        self.directory, self.initial_weight, self.end_times = directory, weights[-1], []
        self.config = flwr.server.ServerConfig(num_rounds=settings["rounds"])

    def aggregate_fit(self, server_round, results, failures):
        parameters, metrics = super().aggregate_fit(server_round, results, failures)
        self.end_times.append(time.perf_counter())
        if server_round == self.config.num_rounds:
            weight_change = float(flwr.common.parameters_to_ndarrays(parameters)[0][-1] - self.initial_weight)
            (temporary_path := self.directory / "result.tmp").write_text(
                json.dumps({"end_times": self.end_times, "weight_change": weight_change})
            )
            temporary_path.rename(self.directory / "result.json")
        return parameters, metrics
