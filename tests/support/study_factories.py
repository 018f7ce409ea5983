"""The study that docs/studies.md shows, and dummy patients for it."""

import re

import numpy as np
import pandas as pd
import yaml

from support import requirements

STUDY = yaml.safe_load(
    re.search("```yaml\n(.*?)```", (requirements.REPOSITORY_ROOT / "docs/studies.md").read_text(), re.DOTALL)[1]
)


def generate_patients(size=900):
    rng = np.random.default_rng(5)
    age = rng.uniform(30, 90, size).round()
    treated = (rng.random(size) < 1 / (1 + np.exp(-(age - 60) / 15))).astype(int)
    years = rng.exponential(8 * np.exp(0.4 * treated - (age - 60) / 30)).round(1) + 0.1
    columns = {"age": age, "treated": treated, "years": years.clip(max=10), "died": (years < 10).astype(int)}
    return pd.DataFrame({"id": range(size), **columns, "site": np.arange(size) % 2})


def split_by_site(frame):
    return [site for _, site in frame.groupby("site")]
