"""Code that both of Flower's paths share. `directory` contains the sites' arrays and settings.json."""

import json
import time
from pathlib import Path

import numpy as np
import torch

from training_benchmark.model import model


def read_settings(directory):
    """Return the contents of settings.json."""
    return json.loads(Path(directory, "settings.json").read_text())


def make_initial_state():
    """Return the seeded initial state dict."""
    torch.manual_seed(0)
    return model().state_dict()


def train_epoch(state, directory, site):
    """Train for one epoch on the rows of `site`. Return the new state dict and the row count."""
    settings, rows = read_settings(directory), torch.from_numpy(np.load(Path(directory, f"{site}.npy")))
    (network := model()).load_state_dict(state)
    optimizer, loss = torch.optim.SGD(network.parameters(), settings["learning_rate"]), torch.nn.BCEWithLogitsLoss()
    for indices in torch.randperm(len(rows)).split(settings["batch_size"]):
        batch = rows[indices]
        optimizer.zero_grad()
        loss(network(batch[:, :-1]), batch[:, -1:]).backward()
        optimizer.step()
    return network.state_dict(), len(rows)


def save_if_last_round(directory, round_number, arrays):
    """After the last round, atomically write `arrays` and the current time to trained.npz."""
    if round_number == read_settings(directory)["rounds"]:
        np.savez(temporary_path := Path(directory, "partial.npz"), *arrays, end=time.time())
        temporary_path.rename(temporary_path.with_stem("trained"))
