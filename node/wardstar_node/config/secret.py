"""References to secrets, so that the configuration file never contains their values."""

import os
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from wardstar.document import Section
from wardstar.errors import SourceError

_INVALID_SECRET_MESSAGE = "give a secret as {env: NAME} or {file: PATH}, never as the secret itself"


class Secret(Section):
    """A reference to an environment variable or a file that holds a secret."""

    model_config = ConfigDict(hide_input_in_errors=True)

    env: str | None = Field(None, description="The variable that holds it.")
    file: Path | None = Field(None, description="The file that holds it.")

    @model_validator(mode="before")
    @classmethod
    def _reject_inline_secret(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not value.keys() <= {"env", "file"}:
            raise ValueError(_INVALID_SECRET_MESSAGE)
        return value

    @model_validator(mode="after")
    def _validate_single_location(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError(_INVALID_SECRET_MESSAGE)
        return self

    def read(self, base_directory: Path, *, single_line: bool = True) -> str:
        """Return the secret without surrounding whitespace. It is not cached, so a rotated secret needs no restart.

        Raise SourceError if it is unreadable or empty or, with `single_line`, contains non-printable characters.
        """
        if self.file is None:
            location, value = f"the environment variable {self.env}", os.environ.get(self.env or "", "")
        else:
            path = base_directory / self.file.expanduser()
            location = f"the file {path}"
            try:
                value = path.read_text(encoding="utf-8-sig")
            except OSError as error:
                raise SourceError(f"cannot read {location} ({error.strerror}); check the path") from None
            except UnicodeError:
                raise SourceError(f"{location} is not UTF-8 text; save it as UTF-8") from None
        value = value.strip()
        if not value or (single_line and not value.isprintable()):
            format_hint = ", on one line" if single_line else ""
            raise SourceError(f"{location} must hold the secret{format_hint}; set it for the node and for its steward")
        return value
