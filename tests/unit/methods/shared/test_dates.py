import pandas as pd
import pytest

from support.descriptive_statistics import simulate_method
from wardstar.report import render

DAYS = pd.date_range("2020-01-01", periods=101)
FRAME = pd.DataFrame({"seen": DAYS.strftime("%Y-%m-%d").repeat(2), "arm": ["a", "b"] * 101})
VARIABLES = {"seen": ("2020-01-01", "2020-12-31"), "arm": ["a", "b"]}
MEAN_DATE = f"{DAYS.mean():%Y-%m-%d}"


@pytest.mark.parametrize("privacy", ["exact", {"epsilon": 900, "delta": 1e-6}], ids=["exact", "private"])
@pytest.mark.parametrize(
    ("method", "params", "table", "expected_cell"),
    [
        ("mean", {"column": "seen", "by": "arm"}, "mean", MEAN_DATE),
        ("quantiles", {"column": "seen"}, "quantiles", MEAN_DATE),
        ("compare", {"column": "seen", "group": "arm"}, "estimates", MEAN_DATE),
        ("table1", {"columns": ["seen"]}, "table1", MEAN_DATE),
        ("histogram", {"column": "seen", "bins": 5}, "histogram", "2020-01-01 to 2020-03-14"),
        (
            "histogram",
            {"column": "seen", "bins": ["2020-01-01", "2021-01-01"]},
            "histogram",
            "2020-01-01 to 2021-01-01",
        ),
    ],
)
def test_tables_format_date_columns_as_dates(method, params, table, expected_cell, privacy):
    outcome = simulate_method(method, [FRAME], VARIABLES, params, privacy, seed=0)
    assert any(expected_cell in row for row in outcome.tables[table].rows)
    cells = [cell for output_table in outcome.tables.values() for row in output_table.rows for cell in row]
    assert not [cell for cell in cells if isinstance(cell, float) and cell > 18_000]


def test_chart_shows_dates_as_years():
    outcome = simulate_method("mean", [FRAME], VARIABLES, {"column": "seen", "by": "arm"})
    assert outcome.exhibits[1].series[0].y == pytest.approx([2020 + 50 / 366] * 2, abs=0.003)
    assert "seen (year)" in render(outcome)
