"""The engine converts a step's argument to its declared type, and refuses a mismatch before any data is read."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pytest
from msgspec import Meta
from numpy.typing import NDArray

from support.engine import build_engine, contribute_column
from wardstar.document import Section
from wardstar.engine.coordinator import Coordinator
from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.method import LocalStep, Step
from wardstar.privacy.layouts import Rows
from wardstar.serialization import wire


@dataclass
class Scaling:
    factors: NDArray[np.float64]
    power: Annotated[int, Meta(ge=1)]


class Params(Section):
    column: str


VALID_ARGUMENT = {"factors": np.array([1.0, 2.0]), "power": 2}
SCALE_STEP = Step(
    lambda cohort, scaling: cohort.columns["x"][:, None] ** scaling.power * scaling.factors,
    lambda variables, scaling: Rows(len(scaling.factors), clip=100),
    name="scale",
    argument_type=Scaling,
)


def parse_argument(argument_type, argument):
    return LocalStep(print, argument_type=argument_type).parse_argument(argument)


def test_step_receives_typed_argument_from_every_call():
    power_step = LocalStep(lambda context, scaling: scaling.power, name="power", argument_type=Scaling)
    query_step = LocalStep(lambda context, argument: context.sum(SCALE_STEP, argument, share=1), name="query")
    federation = build_engine([[1, 2], [3]], [SCALE_STEP, power_step, query_step])
    assert federation.sum(SCALE_STEP, VALID_ARGUMENT, share=1).values == pytest.approx([14, 28])
    assert federation.select(SCALE_STEP, VALID_ARGUMENT, score=lambda total: total, sensitivity=1, share=1) == 1
    assert federation.local(power_step, VALID_ARGUMENT, share=1) == {"site-00": 2, "site-01": 2}
    assert federation.local(query_step, VALID_ARGUMENT, share=1)["site-00"] == pytest.approx([5, 10])


def test_hub_sends_the_argument_unconverted(monkeypatch):
    step = Step(contribute_column, lambda variables, argument: Rows(1), argument_type=tuple[float, float])
    broadcasts, run_round = [], Coordinator.run_round
    monkeypatch.setattr(
        Coordinator,
        "run_round",
        lambda self, round: broadcasts.append(wire.dumps(round.argument)) or run_round(self, round),
    )
    build_engine([[1]], [step]).sum(step, [1, np.float64(2)], share=1)
    assert broadcasts == [wire.dumps([1, np.float64(2)])]


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize(
    "change", [{"power": 0}, {"power": 1.5}, {"power": np.ones(1)}, {"factors": [1.0]}, {"factors": np.ones(2, int)}]
)
def test_site_refuses_mismatch_before_calling_the_step(change, is_local):
    def fail(*arguments):
        pytest.fail("the step was called")

    step_type = LocalStep if is_local else Step
    federation = build_engine([[1]], [step_type(fail, fail, name="step", argument_type=Scaling)])
    untyped_hub_step = step_type(fail, lambda variables, argument: Rows(1), name="step")
    (field,) = change
    with pytest.raises(SiteRefusedError, match=rf"malformed.*\$\.{field}") as raised:
        (federation.local if is_local else federation.sum)(untyped_hub_step, VALID_ARGUMENT | change, share=1)
    assert raised.value.reason == RefusalCode.BAD_REQUEST


def test_step_without_name_or_type_receives_any_argument():
    step, argument = Step(contribute_column, lambda variables, argument: Rows(1)), {"any": {np.float32(1)}}
    assert step.wire_name == "contribute_column/1" and step.parse_argument(argument) is argument


@pytest.mark.parametrize(
    "array_type",
    [np.ndarray, NDArray, NDArray[Any], NDArray[np.floating[Any]], NDArray[np.float32 | np.float64] | None],
)
def test_arrays_are_not_copied(array_type):
    array = np.ones(3, np.float32)
    assert parse_argument(tuple[float, array_type], [np.float64(1), array])[1] is array


def test_numpy_scalars_become_python_numbers():
    parsed = parse_argument(tuple[float, int, bool], [np.float32(0.5), np.uint8(3), np.True_])
    assert parsed == (0.5, 3, True) and list(map(type, parsed)) == [float, int, bool]


def test_pydantic_model_is_parsed():
    assert parse_argument(list[Params], [{"column": "x"}]) == [Params(column="x")]


@pytest.mark.parametrize(
    ("argument_type", "argument"),
    [
        (None, 0),
        (Params, {"column": "x", "unknown": 1}),
        (NDArray[np.float32 | np.float64], np.ones(1, np.float16)),
        (NDArray[np.float64], np.ones(1, np.dtype(float).newbyteorder())),
    ],
)
def test_mismatch_is_refused(argument_type, argument):
    with pytest.raises(SiteRefusedError, match="malformed"):
        parse_argument(argument_type, argument)
