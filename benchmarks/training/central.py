"""Central baselines, trained on the pooled rows: without privacy in scikit-learn, and with privacy in Opacus."""

import itertools
import warnings

import numpy as np
from cases import DELTA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier


def train_with_scikit_learn(case, row_mask=None):
    """Train on the training rows, optionally restricted to `row_mask`. Return predictions for the test rows."""
    inputs, target = case.arrays
    is_train = ~case.is_test if row_mask is None else ~case.is_test & row_mask
    if case.model == "linear":
        return Ridge().fit(inputs[is_train], target[is_train]).predict(inputs[case.is_test])
    model = MLPClassifier((32,), random_state=0) if case.model == "mlp" else LogisticRegression(max_iter=1000)
    with warnings.catch_warnings(action="ignore"):
        probabilities = model.fit(inputs[is_train], target[is_train]).predict_proba(inputs[case.is_test])
    return probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities


def train_with_opacus(
    case,
    epsilon,
    steps,
    sample_rate,
    clip,
    learning_rate,
    hidden_widths=(),
    seed=0,
    mode="hooks",
    use_data_loader=False,
):
    """Train a binary classifier with DP-Adam, and return predictions for the test rows.

    The privacy unit is a row, which is a weaker guarantee than a patient. With `use_data_loader`, batches come from
    Opacus's DataLoader, as in its manual. Otherwise they are indexed from one tensor.
    """
    import torch
    from opacus import PrivacyEngine
    from opacus.accountants.utils import get_noise_multiplier

    torch.manual_seed(seed)
    inputs, target = (torch.tensor(array, dtype=torch.float32) for array in case.arrays)
    is_test = torch.tensor(case.is_test)
    test_inputs, inputs, target = inputs[is_test], inputs[~is_test], target[~is_test]
    layers, width = [], inputs.shape[1]
    for hidden_width in hidden_widths:
        layers, width = [*layers, torch.nn.Linear(width, hidden_width), torch.nn.ReLU()], hidden_width
    model = torch.nn.Sequential(*layers, torch.nn.Linear(width, 1), torch.nn.Flatten(0))
    with warnings.catch_warnings(action="ignore"):
        noise_multiplier = get_noise_multiplier(
            target_epsilon=epsilon, target_delta=DELTA, sample_rate=sample_rate, steps=steps
        )
        loader = torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(inputs, target), batch_size=round(sample_rate * len(inputs))
        )
        loss = torch.nn.BCEWithLogitsLoss()
        model, optimizer, *wrapped = PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.Adam(model.parameters(), learning_rate),
            data_loader=loader,
            criterion=loss,
            noise_multiplier=noise_multiplier,
            max_grad_norm=clip,
            grad_sample_mode=mode,
        )
        loss = wrapped[0] if mode == "ghost" else loss
        batches = itertools.chain.from_iterable(itertools.repeat(wrapped[-1]))
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = learning_rate * (1 - step / steps)
            if use_data_loader:
                batch, labels = next(batches)
            else:
                rows = torch.nonzero(torch.rand(len(inputs)) < sample_rate)[:, 0]
                batch, labels = inputs[rows], target[rows]
            optimizer.zero_grad()
            loss(model(batch), labels).backward()
            optimizer.step()
    with torch.no_grad():
        return np.asarray(model.eval()(test_inputs).sigmoid(), float)
