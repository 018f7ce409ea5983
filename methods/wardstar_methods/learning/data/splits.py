"""Assign patients to the train, validation and test splits.

The split is a function of the patient's key alone, so it is stable across analyses.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from wardstar_methods.learning.params import BaseTrainParams

VALIDATION_SHARE = 0.1


class DataSplit(IntEnum):
    """The split that an example belongs to."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2


def assign_splits(keys: NDArray[np.uint64], params: BaseTrainParams) -> NDArray[np.int8]:
    """Return the DataSplit of each key.

    The test split takes the low end of the hash range and the validation split the high end, so that enabling one does
    not change the other.
    """
    hash_fraction = (hash_keys(keys) >> np.uint64(11)) / 2.0**53
    splits = np.full(len(keys), DataSplit.TRAIN, np.int8)
    splits[hash_fraction < params.test_share] = DataSplit.TEST
    if params.patience:
        splits[hash_fraction >= 1 - VALIDATION_SHARE] = DataSplit.VALIDATION
    return splits


def get_monitored_split(params: BaseTrainParams) -> DataSplit:
    """Return the split whose loss the history reports. Early stopping never uses the test split."""
    return DataSplit.VALIDATION if params.patience else DataSplit.TEST


def hash_keys(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash `keys` with the SplitMix64 finaliser, in which every input bit affects every output bit."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
