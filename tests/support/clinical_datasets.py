"""Loaders of four real datasets. Each returns (pooled frame, {site: frame}), cached, so copy a frame to modify it."""

from functools import cache

import numpy as np
import pandas as pd

from support import requirements

HEART_COLUMNS = [
    *("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg"),
    *("thalach", "exang", "oldpeak", "slope", "ca", "thal", "num"),
]


def _read_csv(name, **options):
    return pd.read_csv(requirements.require_shared_path(f"data/tabular/{name}.gz"), **options)


def _split_by_site(frame, site):
    frame = frame.assign(site=site).reset_index(drop=True)
    return frame, {name: rows.reset_index(drop=True) for name, rows in frame.groupby("site")}


@cache
def load_heart():
    """Load 920 patients at 4 hospitals. `chol` is missing in Switzerland, and `disease` is whether `num` is above 0."""
    frame = pd.concat(
        _read_csv(f"heart-processed.{site}.data", names=HEART_COLUMNS, na_values="?", dtype=float).assign(site=site)
        for site in ("cleveland", "hungarian", "switzerland", "va")
    )
    return _split_by_site(
        frame.assign(chol=frame.chol.replace(0, np.nan), disease=(frame.num > 0).astype(int)), frame.site
    )


@cache
def load_lung():
    """Load 227 patients at 18 institutions, most of which lack a level of `ph_ecog`. Some times are tied."""
    frame = _read_csv("ncctg-lung.csv").dropna(subset="inst").rename(columns=lambda name: name.replace(".", "_"))
    return _split_by_site(frame, frame.inst.map("inst-{:.0f}".format))


@cache
def load_brca():
    """Load 1,088 patients in 6 regions, with `time`, `event`, `age` and indicators such as `race_white`."""
    frame = _read_csv("tcga-brca.csv").merge(_read_csv("tcga-brca-split.csv"), on="pid")
    frame = frame.rename(columns={"T": "time", "E": "event", "age_at_index": "age"})
    frame.columns = frame.columns.str.lower().str.replace(r"\W+", "_", regex=True).str.strip("_")
    return _split_by_site(frame.drop(columns=["fold", "fold2"]), "region-" + frame.fold2.str[-1])


@cache
def load_diabetes():
    """Load 101,766 stays of 71,518 patients, split into 4 sites by `patient_nbr` because the data name no hospital."""
    frame = _read_csv("diabetes130.csv", na_values="?", keep_default_na=False, low_memory=False).rename(
        columns=str.lower
    )
    return _split_by_site(frame, "site-" + (frame.patient_nbr % 4).astype(str))
