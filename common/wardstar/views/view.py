"""Compiler from a ViewDefinition to one Python function that maps a resource to its rows."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from wardstar.errors import InvalidInputError
from wardstar.views.datatypes import NUMBER_TYPES, PYTHON_TYPES
from wardstar.views.definition import ColumnDefinition, Select, ViewDefinition, parse_constant, parse_definition
from wardstar.views.fhirpath import Compiler, Value
from wardstar.views.program import Function, Program
from wardstar.views.runtime import CompiledFunction, Row
from wardstar.views.syntax import Node, parse_fhirpath

MAX_FHIRPATH_CHARACTERS = 100_000  # The total over all of a view's expressions.

_PRIMITIVE_TYPES = (str, bool, *NUMBER_TYPES)
_SYSTEM_CONSTANTS = {"ucum": "http://unitsofmeasure.org", "sct": "http://snomed.info/sct", "loinc": "http://loinc.org"}


class Column(NamedTuple):
    """The name and type of an output column, and whether it holds a list."""

    name: str
    type: str | None  # The FHIR type, if declared or inferred from the expression.
    collection: bool


class View:
    """A compiled view. It holds no state between resources, so threads may share it."""

    def __init__(self, definition: ViewDefinition) -> None:
        self._program = Program()
        self._entry = entry = self._program.add_function()
        self.resource = definition.resource
        self.digest = hashlib.sha256(definition.model_dump_json().encode()).hexdigest()
        self.columns = _ViewCompiler(self._program).compile_definition(definition, entry)
        self._strict_function = self._program.build_callable(entry)

    def rows(self, resource: dict[str, Any]) -> list[Row]:
        """Return one tuple per row, in the order of `columns`. A resource of another type gives no rows.

        Raise InvalidInputError if a value has the wrong type or cardinality, or the resource exceeds a limit.
        """
        if resource.get("resourceType") != self.resource:
            return []
        try:
            rows: list[Row] = self._strict_function(resource, 0, resource)
        except InvalidInputError as error:
            raise InvalidInputError.for_field(self._program.get_error_field_path(error), str(error)) from None
        except RecursionError:
            raise InvalidInputError("the resource is nested too deeply for this view; leave it out") from None
        return rows

    def lenient_rows(self, resource: dict[str, Any]) -> list[Row]:
        """Return the rows of `resource`, which must be of the view's type, without raising.

        A value of the wrong type or cardinality is missing. A resource that exceeds a limit gives no rows.
        """
        try:
            rows: list[Row] = self._lenient_function(resource, 0, resource)
        except ValueError, TypeError, ArithmeticError, RecursionError:
            return []
        return rows

    @cached_property
    def _lenient_function(self) -> CompiledFunction:
        return self._program.build_callable(self._entry, lenient=True)


def compile_view(definition: Mapping[str, Any]) -> View:
    """Validate and compile a ViewDefinition. Raise InvalidInputError, with the field path, if it is invalid."""
    return View(parse_definition(definition))


@dataclass
class _RowLayout:
    """The components of a select's rows: single cells, and tables to cross-join."""

    columns: list[Column] = field(default_factory=list)
    # The row for a forEachOrNull over an empty collection.
    null_row: list[int | None] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)

    def add_table(self, name: str, source: _RowLayout) -> None:
        self.columns += source.columns
        self.null_row += source.null_row
        self.parts.append(f"*r{len(self.tables)}")
        self.tables.append(name)

    def generate_code(self) -> str:
        row = _format_tuple(self.parts)
        if not self.tables:
            return f"[{row}]"
        if len(self.tables) == 1:
            (table,) = self.tables
            if len(self.parts) == 1:
                return table
            # Most tables have one row, and starting a comprehension costs more than building that row.
            table_index = self.parts.index("*r0")
            before, after = _format_tuple(self.parts[:table_index]), _format_tuple(self.parts[table_index + 1 :])
            fallback = f"extend_rows({before}, {table}, {after})"
            return f"[{before} + {table}[0] + {after}] if len({table}) == 1 else {fallback}"
        names = ", ".join(f"r{index}" for index in range(len(self.tables)))
        return f"[{row} for {names} in cross_join({', '.join(self.tables)})]"


class _ViewCompiler:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._character_count = 0

    def compile_definition(self, definition: ViewDefinition, entry: Function) -> tuple[Column, ...]:
        compiler = Compiler(entry, self._bind_variables(definition), Value("this", definition.resource, is_root=True))
        for index, where in enumerate(definition.where):
            with self._locate_errors(f"where.{index}.path"):
                name = compiler.compile_node(self._parse_path(where.path)).name
                entry.add_statement(f"if {name} is not True and not check_where({name}): return []")
        layout = _RowLayout()
        for index, select in enumerate(definition.select):
            self._compile_select(select, f"select.{index}", compiler, layout)
        with self._locate_errors("select"):
            entry.add_statement(f"return {layout.generate_code()}")
            if not layout.columns:
                raise InvalidInputError("the view has no column; add one")
            [(name, use_count)] = Counter(column.name for column in layout.columns).most_common(1)
            if use_count > 1:
                raise InvalidInputError(f"{use_count} columns are named `{name}`; rename all but one")
        return tuple(layout.columns)

    def _bind_variables(self, definition: ViewDefinition) -> dict[str, Value]:
        bind_constant = self._program.bind_constant
        variables = dict.fromkeys(("resource", "rootResource"), Value("root", definition.resource, is_root=True))
        variables["rowIndex"] = Value("index", "integer")
        for index, constant in enumerate(definition.constant):
            with self._locate_errors(f"constant.{index}"):
                name, value, type_name = parse_constant(constant)
                if name in variables:
                    raise InvalidInputError(f"%{name[:80]} is defined already; choose another name")
                variables[name] = Value(bind_constant(value), type_name)
        return {name: Value(bind_constant(url), "string") for name, url in _SYSTEM_CONSTANTS.items()} | variables

    def _compile_select(self, select: Select, field_path: str, compiler: Compiler, layout: _RowLayout) -> None:
        if (focus := self._compile_iteration(select, field_path, compiler)) is None:
            self._compile_select_body(select, field_path, compiler, layout)
            return
        inner, nested = compiler.create_nested(focus.type), _RowLayout()
        self._compile_select_body(select, field_path, inner, nested)
        with self._locate_errors(field_path):
            inner.function.add_statement(f"return {nested.generate_code()}")
            source, function = focus.name, inner.function.name
            is_single = f"type({source}) is list and len({source}) == 1 and {source}[0] is not None"
            rows = f"({function}({source}[0], 0, root) if {is_single} else select_for_each({source}, {function}, root))"
            if select.forEachOrNull is not None:
                null_rows = f"[{self._program.bind_constant(tuple(nested.null_row))}]"
                rows = f"{null_rows} if {source} is None else {rows} or ([] if to_list({source}) else {null_rows})"
            layout.add_table(compiler.function.assign_variable(rows), nested)

    def _compile_iteration(self, select: Select, field_path: str, compiler: Compiler) -> Value | None:
        for keyword, path in (("forEach", select.forEach), ("forEachOrNull", select.forEachOrNull)):
            if path is not None:
                with self._locate_errors(f"{field_path}.{keyword}"):
                    return compiler.compile_node(self._parse_path(path))
        if select.repeat is None:
            return None
        with self._locate_errors(f"{field_path}.repeat"):
            paths = "".join(f"{compiler.compile_function(self._parse_path(path))}, " for path in select.repeat)
            return Value(compiler.function.assign_variable(f"collect_descendants(this, ({paths}), index, root)"))

    def _compile_select_body(self, select: Select, field_path: str, compiler: Compiler, layout: _RowLayout) -> None:
        for index, column in enumerate(select.column):
            with self._locate_errors(f"{field_path}.column.{index} ({column.name})"):
                self._compile_column(column, compiler, layout)
        for index, child in enumerate(select.select):
            self._compile_select(child, f"{field_path}.select.{index}", compiler, layout)
        if select.unionAll:
            self._compile_union(select.unionAll, f"{field_path}.unionAll", compiler, layout)

    def _compile_column(self, column: ColumnDefinition, compiler: Compiler, layout: _RowLayout) -> None:
        value = compiler.compile_node(self._parse_path(column.path))
        declared_type = column.type and column.type.removeprefix("http://hl7.org/fhir/StructureDefinition/")
        if declared_type and declared_type not in PYTHON_TYPES and not declared_type[0].isupper():
            raise InvalidInputError(
                f"{declared_type[:80]!r} is not a FHIR type; use one such as string, decimal or dateTime"
            )
        python_types = self._program.bind_constant(
            PYTHON_TYPES.get(declared_type, (dict,)) if declared_type else _PRIMITIVE_TYPES
        )
        name = value.name
        if column.collection:
            code = f"to_list_cell({name}, {python_types})"
        else:
            fallback = f"to_scalar_cell({name}, {python_types})"
            code = f"{name} if {name} is None or type({name}) in {python_types} else {fallback}"
        layout.columns.append(Column(column.name, declared_type or value.type, column.collection))
        layout.null_row.append(0 if name == "index" and not column.collection else None)
        layout.parts.append(compiler.function.assign_variable(code))

    def _compile_union(self, selects: list[Select], field_path: str, compiler: Compiler, layout: _RowLayout) -> None:
        branches = [_RowLayout() for _ in selects]
        for index, (select, branch) in enumerate(zip(selects, branches, strict=True)):
            self._compile_select(select, f"{field_path}.{index}", compiler, branch)
            if _describe_columns(branch) != _describe_columns(branches[0]):
                expected = ", ".join(_describe_columns(branches[0]))
                raise InvalidInputError.for_field(
                    f"{field_path}.{index}", f"give it the first branch's columns, in order: {expected}"
                )
        merged = [
            branch_columns[0] if len(set(branch_columns)) == 1 else branch_columns[0]._replace(type=None)
            for branch_columns in zip(*(branch.columns for branch in branches), strict=True)
        ]
        with self._locate_errors(field_path):
            rows = compiler.function.assign_variable(
                f"flatten_collections([{', '.join(branch.generate_code() for branch in branches)}])"
            )
        layout.add_table(rows, _RowLayout(merged, branches[0].null_row))

    def _parse_path(self, text: str) -> Node:
        self._character_count += len(text)
        if self._character_count > MAX_FHIRPATH_CHARACTERS:
            raise InvalidInputError(
                f"the view has more than {MAX_FHIRPATH_CHARACTERS:,} characters of FHIRPath; split it"
            )
        return parse_fhirpath(text)

    @contextmanager
    def _locate_errors(self, field_path: str) -> Iterator[None]:
        self._program.field_path = field_path
        try:
            yield
        except InvalidInputError as error:
            raise InvalidInputError.for_field(field_path, str(error)) from None


def _format_tuple(parts: list[str]) -> str:
    return "(" + "".join(f"{part}, " for part in parts) + ")"


def _describe_columns(layout: _RowLayout) -> list[str]:
    return [column.name + (" (a collection)" if column.collection else "") for column in layout.columns]
