"""A step: the installed function whose per-patient contributions a site sums."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeForm, cast

import msgspec

from wardstar.data.cohorts.cohort import Cohort
from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.privacy.layouts import Layout
from wardstar.serialization.conversion import convert_value
from wardstar.spec.analysis import Variable

Variables = Mapping[str, Variable]


@dataclass(frozen=True, kw_only=True)
class BaseStep[A]:
    """The typed argument that both kinds of step have."""

    argument_type: TypeForm[A] = Any
    """The type to which the engine converts the argument, before it calls any function of the step.

    The caller passes the serializable form, such as a dict for a dataclass. By default nothing is validated.
    """

    def parse_argument(self, argument: object) -> A:
        """Return `argument` as an `argument_type`. Raise SiteRefusedError if it does not match that type."""
        try:
            return cast(A, convert_value(argument, self.argument_type))
        except msgspec.ValidationError as error:
            raise SiteRefusedError(RefusalCode.BAD_REQUEST, f"the hub's step argument is malformed: {error}") from None


@dataclass(frozen=True)
class Step[A = Any](BaseStep[A]):
    """A function from a cohort and a public argument to per-patient contributions, with the layout that bounds them."""

    contribute: Callable[[Cohort, A], Any]
    layout: Callable[[Variables, A], Layout]
    version: int = 1
    name: str | None = None
    """The name in requests and audit logs. It defaults to the name of `contribute`; set it to allow renaming that."""

    @property
    def wire_name(self) -> str:
        """The name and version that identify this step in a request."""
        return f"{self.name or self.contribute.__name__}/{self.version}"
