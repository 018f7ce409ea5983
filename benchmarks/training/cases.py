"""Training tasks on public datasets, for both federated and central training."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from wardstar import simulate
from wardstar.splitting import split
from wardstar_methods.learning import is_held_out, predict

DATA_DIRECTORY = Path(__file__).parents[3] / "shared/data/tabular"
DELTA = 1e-6


@dataclass
class Case:
    """A training task. `frame` has no missing values, and has the columns `id` and `site`."""

    frame: pd.DataFrame
    model: str
    target: str
    variables: dict

    @property
    def features(self):
        """The names of all variables except the target."""
        return [name for name in self.variables if name != self.target]

    @cached_property
    def sites(self):
        """The rows of `frame`, by site."""
        return split(self.frame, by="column", on="site")

    def build_analysis(self, epsilon=None, **params):
        """Return a `train` analysis, which is exact if `epsilon` is None."""
        return {
            "method": "train",
            "patient": "id",
            "variables": self.variables,
            "params": {"model": self.model, "target": self.target, "features": self.features} | params,
            "privacy": {"epsilon": epsilon, "delta": DELTA} if epsilon else "exact",
        }

    @cached_property
    def is_test(self):
        """A boolean mask of the held-out rows."""
        return is_held_out(self.build_analysis(), self.frame)

    def train(self, output_directory, epsilon=None, seed=0, **params):
        """Simulate the analysis. Return its result, and the released model's predictions for the test rows."""
        outcome = simulate(self.build_analysis(epsilon, **params), self.sites, out=output_directory, seed=seed)
        predictions = predict(Path(output_directory) / "model.safetensors", self.frame[self.is_test])
        return outcome.result, predictions.to_numpy()

    @cached_property
    def arrays(self):
        """The inputs, with numeric columns standardised and categorical columns one-hot encoded, and the target."""
        inputs, is_train = [], ~self.is_test
        for name in self.features:
            column, variable = self.frame[name], self.variables[name]
            if "range" in variable:
                column = column.clip(*variable["range"])
                inputs.append(((column - column[is_train].mean()) / (column[is_train].std() or 1)).to_numpy()[:, None])
            else:
                indicators = np.equal.outer(column.to_numpy(), variable["levels"])
                inputs.append(indicators - indicators[is_train].mean(axis=0))
        target, levels = self.frame[self.target], self.variables[self.target].get("levels")
        return np.hstack(inputs), (target.map(levels.index) if levels else target).to_numpy()


def _build_case(frame, model, target, ranges, skewed_by=None):
    """Build a `Case` in which columns that are not in `ranges` are categorical.

    If `frame` has no `site` column, split it into eight sites: by clusters of `skewed_by`, or else with label skew.
    """
    frame = frame.rename(columns=str.lower)
    if "id" not in frame:
        frame = frame.assign(id=range(len(frame)))
    if "site" not in frame:
        rule = {"by": "clusters", "on": skewed_by} if skewed_by else {"by": "dirichlet", "on": target}
        frame = pd.concat(rows.assign(site=site) for site, rows in split(frame, 8, patient="id", **rule).items())
    names = [name for name in frame if name not in ("id", "site")]
    variables = {
        name: {"range": list(ranges[name])} if name in ranges else {"levels": sorted(set(frame[name].tolist()))}
        for name in names
    }
    return Case(frame.sort_values("id", kind="stable").reset_index(drop=True), model, target, variables)


def _infer_wide_ranges(frame, names):
    """Return a range for each of `names` that simulates public knowledge: the extremes, rounded out to powers of 2."""
    round_outwards = lambda value: np.sign(value) * 2.0 ** np.ceil(np.log2(abs(value) + 1e-9))  # noqa: E731
    return {
        name.lower(): (min(round_outwards(frame[name].min()), 0.0), round_outwards(frame[name].max())) for name in names
    }


def load_diabetes():
    """Diabetes-130: predict readmission within 30 days, with up to 40 stays per patient."""
    stays = pd.read_csv(DATA_DIRECTORY / "diabetes130.csv.gz", dtype=str, keep_default_na=False).replace("?", "unknown")
    ranges = {
        "time_in_hospital": (1, 14),
        "num_lab_procedures": (0, 150),
        "num_procedures": (0, 6),
        "num_medications": (0, 100),
        "number_diagnoses": (1, 16),
        **dict.fromkeys(["number_outpatient", "number_emergency", "number_inpatient"], (0, 20)),
    }
    categories = ["race", "gender", "age", "admission_type_id", "discharge_disposition_id", "admission_source_id"]
    categories += ["max_glu_serum", "A1Cresult", "metformin", "insulin", "change", "diabetesMed"]
    frame = stays[categories].join(stays[list(ranges)].astype(float))
    frame = frame.assign(id=stays.patient_nbr.astype(int), readmitted=(stays.readmitted == "<30").astype(int))
    return _build_case(frame, "logistic", "readmitted", ranges)


def load_heart():
    """Heart Disease: the four original hospitals as sites, with the columns that all of them recorded."""
    names = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"]
    hospitals = []
    for site in ("cleveland", "hungarian", "switzerland", "va"):
        table = pd.read_csv(DATA_DIRECTORY / f"heart-processed.{site}.data.gz", header=None, na_values="?")
        hospital = table.iloc[:, :10].set_axis(names, axis=1).drop(columns=["chol", "fbs"])
        hospitals.append(hospital.assign(disease=(table[13] > 0).astype(int), site=site).dropna())
    ranges = {"age": (18, 90), "trestbps": (80, 220), "thalach": (60, 220), "oldpeak": (-3, 7)}
    return _build_case(pd.concat(hospitals, ignore_index=True), "logistic", "disease", ranges)


def load_adult():
    """Adult: predict income by logistic regression."""
    frame = pd.read_csv(DATA_DIRECTORY / "adult-raw-train.csv.gz", skipinitialspace=True).replace("?", "unknown")
    return _build_case(frame, "logistic", "income", _infer_wide_ranges(frame, frame.select_dtypes("number")))


def load_magic():
    """MAGIC: predict the particle class with an MLP."""
    frame = pd.read_csv(DATA_DIRECTORY / "magic.csv.gz")
    return _build_case(frame, "mlp", "class", _infer_wide_ranges(frame, frame.select_dtypes("number")))


def load_nursery():
    """Nursery: predict the class by softmax regression."""
    frame = pd.read_csv(DATA_DIRECTORY / "nursery.csv.gz").query("classification != 'recommend'")
    return _build_case(frame, "softmax", "classification", {})


def load_elevation():
    """Covertype: predict elevation by linear regression."""
    frame = pd.read_csv(DATA_DIRECTORY / "covtype-93k.csv.gz", nrows=20_000).filter(regex="^(?!Soil)")
    return _build_case(
        frame, "linear", "elevation", _infer_wide_ranges(frame, frame.columns[:10]), skewed_by="elevation"
    )


def load_covertype():
    """Covertype: predict the cover type with an MLP."""
    frame = pd.read_csv(DATA_DIRECTORY / "covtype-93k.csv.gz").tail(40_000)
    frame = frame.filter(regex="^(?!Soil)").assign(soil=frame.filter(like="Soil").to_numpy().argmax(axis=1))
    return _build_case(frame, "mlp", "cover_type", _infer_wide_ranges(frame, frame.columns[:10]))


def load_credit():
    """Credit: predict fraud by logistic regression."""
    frame = pd.read_csv(DATA_DIRECTORY / "credit.csv.gz").drop(columns="Time")
    return _build_case(frame, "logistic", "class", _infer_wide_ranges(frame, frame.columns[:-1]))


def load_mushroom():
    """Mushroom: predict edibility by logistic regression."""
    frame = pd.read_csv(DATA_DIRECTORY / "mushroom.csv.gz").replace("?", "unknown")
    return _build_case(frame, "logistic", frame.columns[0].lower(), {})


def load_stay():
    """Diabetes-130: predict the length of stay by linear regression."""
    case = load_diabetes()
    return replace(case, model="linear", target="time_in_hospital")
