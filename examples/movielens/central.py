"""The lesson's upper bound: the same model on all ratings in one place, by alternating least squares."""

import itertools

import numpy as np
from scipy.sparse import csr_array


def tuned_rmse(ratings, is_test):
    """The best of nine settings on the test itself, which flatters the baseline."""
    return min(rmse(ratings, is_test, rank, ridge) for rank, ridge in itertools.product((4, 8, 16), (10, 14, 18)))


def rmse(ratings, is_test, rank, ridge):
    users, items = (ratings[name].factorize()[0] for name in ("user_id", "item_id"))
    stars, train = ratings.rating.to_numpy() - ratings.rating[~is_test].mean(), ~is_test
    of_users = np.zeros((users.max() + 1, rank + 1))
    of_items = np.random.default_rng(0).normal(0, 0.1, (items.max() + 1, rank + 1))
    for _ in range(15):
        of_users = _best(len(of_users), users[train], of_items, items[train], stars[train], ridge)
        of_items = _best(len(of_items), items[train], of_users, users[train], stars[train], ridge)
    user, item = of_users[users[is_test]], of_items[items[is_test]]
    predicted = (user[:, 1:] * item[:, 1:]).sum(axis=1) + user[:, 0] + item[:, 0]
    return float(np.sqrt(np.mean((predicted - stars[is_test]) ** 2)))


def _best(count, own, fixed, other, stars, ridge):
    """Each row is a bias and then factors. One side's, with the other side's held fixed."""
    design, width = np.column_stack([np.ones(len(fixed)), fixed[:, 1:]]), fixed.shape[1]
    rated = csr_array((np.ones(len(own)), (own, other)), (count, len(fixed)))
    residuals = csr_array((stars - fixed[other, 0], (own, other)), rated.shape)
    squares = rated @ np.einsum("ij,ik->ijk", design, design).reshape(len(fixed), -1)
    left = squares.reshape(count, width, width) + np.diag([ridge / 3, *[ridge] * (width - 1)])
    return np.linalg.solve(left, (residuals @ design)[:, :, None])[:, :, 0]
