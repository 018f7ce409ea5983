"""Incremental generation of Python source.

The source contains only built-in templates and numbered names. Every literal in a view is bound to such a name as a
value, so no text from a view is ever parsed as Python.
"""

import operator
import re
import traceback
from itertools import count
from typing import Any

from wardstar.views import runtime

_SOURCE_FILENAME = "<view>"


class Program:
    """A set of generated functions and the constants that they refer to."""

    def __init__(self) -> None:
        self.field_path = ""  # The element of the view that is being compiled.
        self._functions: list[Function] = []
        self._name_counter = count()
        self._constant_names: dict[tuple[type, str], str] = {}
        self._namespace: dict[str, Any] = {**vars(runtime), "operator": operator}
        self._field_paths_by_line: list[str] = []

    def allocate_name(self, prefix: str) -> str:
        """Return a new unique identifier that starts with `prefix`."""
        return f"{prefix}{next(self._name_counter)}"

    def bind_constant(self, value: object) -> str:
        """Return the identifier by which generated code refers to `value`. Identical constants share one."""
        name = self._constant_names.setdefault((type(value), repr(value)), self.allocate_name("c"))
        self._namespace[name] = value
        return name

    def add_function(self) -> Function:
        """Create an empty function in this program and return it."""
        self._functions.append(function := Function(self))
        return function

    def build_callable(self, entry: Function, lenient: bool = False) -> runtime.CompiledFunction:
        """Compile the program and return `entry`.

        If `lenient`, an assignment that raises InvalidInputError gives None.
        """
        lines = [line for function in self._functions for line in function.generate_lines(lenient)]
        if not lenient:
            self._field_paths_by_line = [field_path for _, field_path in lines]
        namespace = dict(self._namespace)
        exec(compile("\n".join(code for code, _ in lines), _SOURCE_FILENAME, "exec"), namespace)
        compiled: runtime.CompiledFunction = namespace[entry.name]
        return compiled

    def get_error_field_path(self, error: BaseException) -> str:
        """Return the field path of the view element whose generated code raised `error`."""
        line_numbers = [
            line
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_code.co_filename == _SOURCE_FILENAME
        ]
        return self._field_paths_by_line[line_numbers[-1] - 1]


class Function:
    """Straight-line code without side effects, so a subexpression that several columns share is computed once."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.name = program.allocate_name("f")
        self._steps: list[tuple[str | None, str, str]] = []  # The assigned name, the code and the field path.
        self._names_by_code: dict[str, str] = {}

    def add_statement(self, statement: str) -> None:
        """Append `statement`, which is never removed as dead code."""
        self._steps.append((None, statement, self.program.field_path))

    def assign_variable(self, code: str) -> str:
        """Return a variable that holds the expression `code`, reusing an earlier assignment of the same code."""
        if code not in self._names_by_code:
            self._names_by_code[code] = name = self.program.allocate_name("v")
            self._steps.append((name, f"{name} = {code}", self.program.field_path))
        return self._names_by_code[code]

    def generate_lines(self, lenient: bool) -> list[tuple[str, str]]:
        """Return (code, field path) pairs without dead assignments, such as the choice lookup before `ofType()`."""
        live_names: set[str | None] = {None}
        live_lines = []
        for name, code, field_path in reversed(self._steps):
            if name in live_names:
                live_names.update(re.findall(r"\bv\d+", code))
                guarded = f"try: {code}\n    except InvalidInputError: {name} = None" if lenient and name else code
                live_lines.append((f"    {guarded}", field_path))
        return [(f"def {self.name}(this, index, root):", ""), *reversed(live_lines)]
