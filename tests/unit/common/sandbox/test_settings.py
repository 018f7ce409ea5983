import pytest

from wardstar.document import validate_document
from wardstar.errors import InvalidInputError
from wardstar.sandbox.container import ContainerRunner
from wardstar.sandbox.handle import Limits
from wardstar.sandbox.process import ProcessRunner
from wardstar.sandbox.settings import SandboxSettings


def test_settings_build_their_runner():
    assert SandboxSettings().build_runner() == ProcessRunner(Limits(600, 4096))
    values = {"runner": "container", "image": "approved:1", "seconds": "5", "memory_mib": "128"}
    assert validate_document(SandboxSettings, values).build_runner() == ContainerRunner("approved:1", Limits(5, 128))


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"runner": "container"}, "needs `image`"),
        ({"image": "approved:1"}, "only with `runner: container`"),
        ({"runner": "unconfined"}, "runner"),
        ({"seconds": "0"}, "seconds"),
        ({"seconds": "inf"}, "seconds"),
        ({"memory_mib": "0"}, "memory_mib"),
    ],
)
def test_bad_settings_are_refused(values, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        validate_document(SandboxSettings, values)


@pytest.mark.parametrize("values", [{"seconds": float("nan")}, {"seconds": -1}, {"memory_mib": 0}])
def test_non_positive_or_nan_limits_are_refused(values):
    with pytest.raises(InvalidInputError):
        Limits(**values)
