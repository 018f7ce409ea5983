"""Compiler from FHIRPath syntax trees to Python source."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

lazy from lark import Token

from wardstar.errors import InvalidInputError
from wardstar.views import temporal
from wardstar.views.datatypes import (
    CHOICE_ELEMENTS,
    COMPLEX_TYPES,
    PYTHON_TYPES,
    QUANTITY_TYPES,
    RESOURCE_TYPES,
    STRING_TYPES,
    TYPE_BY_SUFFIX,
    get_choice_suffix,
)
from wardstar.views.operations import FUNCTIONS, ITERATING_FUNCTIONS, LOGICAL_OPERATORS, OPERATORS, SPECIAL_FUNCTIONS
from wardstar.views.program import Function
from wardstar.views.syntax import Node, unquote_token


class Value(NamedTuple):
    """A FHIRPath collection at compile time: the Python variable that holds it, and its static properties."""

    name: str
    type: str | None = None
    origin: tuple[Value, str] | None = None  # The parent and the element name, directly after a member access.
    is_root: bool = False  # Whether this is the resource itself, and therefore exactly one dict.


class Compiler:
    """Emits FHIRPath expressions into one function. Each grammar rule has a `_compile_<rule>` method."""

    def __init__(self, function: Function, variables: Mapping[str, Value], this: Value) -> None:
        self.function, self._variables, self._focus = function, variables, this
        self._bind_constant = function.program.bind_constant

    def compile_node(self, node: Node | None) -> Value:
        """Emit the code for `node` and return its value. None stands for the current focus, `$this`."""
        if node is None:
            return self._focus
        value: Value = getattr(self, f"_compile_{node.data}")(*node.children)
        return value

    def create_nested(self, item_type: str | None) -> Compiler:
        """Return a compiler for a new function whose `$this` has the type `item_type`."""
        return Compiler(self.function.program.add_function(), self._variables, Value("this", item_type))

    def compile_function(self, node: Node, item_type: str | None = None) -> str:
        """Compile `node` into a new function and return that function's name."""
        inner = self.create_nested(item_type)
        inner.function.add_statement(f"return {inner.compile_node(node).name}")
        return inner.function.name

    def _assign_value(self, code: str, type_name: str | None = None) -> Value:
        return Value(self.function.assign_variable(code), type_name)

    def _compile_this(self) -> Value:
        return self._focus

    def _compile_nothing(self) -> Value:
        return Value(self._bind_constant(None))

    def _compile_boolean(self, token: Token) -> Value:
        return Value(self._bind_constant(token == "true"), "boolean")

    def _compile_string(self, token: Token) -> Value:
        return Value(self._bind_constant(unquote_token(token)), "string")

    def _compile_number(self, token: Token) -> Value:
        if "." not in token:
            return Value(self._bind_constant(int(token)), "integer")
        # Use Decimal where a float would lose precision, such as the trailing zero of 1.50.
        return Value(self._bind_constant(float(token) if str(float(token)) == token else Decimal(token)), "decimal")

    def _compile_moment(self, token: Token) -> Value:
        type_name = "time" if token.startswith("@T") else "dateTime" if "T" in token else "date"
        if not temporal.parse_temporal(text := token[1:].strip("T")):
            raise InvalidInputError(
                f"{token} is not a date or time; write it as @2024-01-31, @2024-01-31T08:00:00Z or @T08:00"
            )
        return Value(self._bind_constant(text), type_name)

    def _compile_variable(self, token: Token) -> Value:
        if (name := unquote_token(token)) not in self._variables:
            raise InvalidInputError(f"%{name[:80]} is not defined; add it under `constant`")
        return self._variables[name]

    def _compile_member(self, base: Node | None, token: Token) -> Value:
        parent, name = self.compile_node(base), unquote_token(token)
        if base is None and name[:1].isupper():  # A leading type name, as in `Patient.name`.
            return parent if name == parent.type else self._emit_resource_filter(parent, name)
        if name == "extension":
            return self._emit_extensions(parent)
        value = self._emit_child(parent, name)
        if name not in CHOICE_ELEMENTS:
            return value
        choice_code = f"None if {parent.name} is None else get_choice({parent.name}, {self._bind_constant(name)})"
        dict_check = "" if parent.is_root else f" and type({parent.name}) is dict"
        code = f"{value.name} if {value.name} is not None{dict_check} else {choice_code}"
        return value._replace(name=self.function.assign_variable(code))

    def _emit_child(self, parent: Value, name: str) -> Value:
        parent_name, key = parent.name, self._bind_constant(name)
        code = (
            f"{parent_name}.get({key}) if type({parent_name}) is dict else None if {parent_name} "
            f"is None else get_member({parent_name}, {key})"
        )
        return Value(
            self.function.assign_variable(f"{parent_name}.get({key})" if parent.is_root else code),
            origin=(parent, name),
        )

    def _emit_extensions(self, parent: Value) -> Value:
        direct = self._emit_child(parent, "extension")
        if parent.origin is None:
            return direct
        container, name = parent.origin  # FHIR JSON stores a primitive's extensions in the sibling `_name`.
        sibling = self._emit_child(self._emit_child(container, f"_{name}"), "extension")
        return self._assign_value(f"flatten_collections([{direct.name}, {sibling.name}])")

    def _compile_index(self, base: Node, position: Node) -> Value:
        value = self.compile_node(base)
        index = self._assign_value(f"get_integer({self.compile_node(position).name})").name
        code = f"None if {index} is None or {index} < 0 else to_list({value.name})[{index} : {index} + 1]"
        return self._assign_value(code, value.type)

    def _compile_sign(self, sign: Token, operand: Node) -> Value:
        return self._assign_value(
            f"apply_arithmetic({self.compile_node(operand).name}, {-1 if sign == '-' else 1}, operator.mul)"
        )

    def _compile_union(self, *nodes: Node) -> Value:
        values = [self.compile_node(node) for node in nodes]
        type_names = {value.type for value in values}
        type_name = type_names.pop() if len(type_names) == 1 else None
        if all(node.data == "string" for node in nodes):
            return Value(
                self._bind_constant(list(dict.fromkeys(unquote_token(node.children[0]) for node in nodes))), type_name
            )
        return self._assign_value(
            f"remove_duplicates(flatten_collections([{', '.join(value.name for value in values)}]))", type_name
        )

    def _compile_binary(self, first: Node, symbol: Token, second: Node) -> Value:
        left, right = self.compile_node(first), self.compile_node(second)
        if symbol in LOGICAL_OPERATORS:
            return self._assign_value(
                LOGICAL_OPERATORS[symbol].format(self._emit_boolean(left), self._emit_boolean(right)), "boolean"
            )
        template, type_name = OPERATORS[symbol]
        as_text = left.type in STRING_TYPES or right.type in STRING_TYPES
        return self._assign_value(template.format(left.name, right.name, as_text=as_text), type_name)

    def _emit_boolean(self, value: Value) -> str:
        name = value.name
        return self.function.assign_variable(f"{name} if type({name}) is bool else to_boolean({name})")

    def _compile_type_test(self, base: Node | None, keyword: Token, *names: Token) -> Value:
        return self._emit_type_operator(keyword, self.compile_node(base), unquote_token(names[-1]))

    def _emit_type_operator(self, keyword: str, value: Value, name: str) -> Value:
        matching = self._emit_type_filter(value, name)
        if keyword != "is":
            return matching
        return self._assign_value(
            f"None if get_single({value.name}) is None else bool(to_list({matching.name}))", "boolean"
        )

    def _emit_type_filter(self, value: Value, name: str) -> Value:
        type_name = TYPE_BY_SUFFIX.get(name, name)  # Map System types to FHIR types: String to string.
        if type_name not in PYTHON_TYPES:
            return self._emit_resource_filter(value, type_name)
        if value.type in PYTHON_TYPES:
            return (
                value
                if value.type == type_name or (type_name == "Quantity" and value.type in QUANTITY_TYPES)
                else self._compile_nothing()
            )
        if value.origin is None:
            if type_name in ("boolean", "integer", "decimal"):
                return self._assign_value(
                    f"filter_by_type({value.name}, {self._bind_constant(PYTHON_TYPES[type_name])})", type_name
                )
            raise InvalidInputError("the type is not known here; put ofType() straight after the element's name")
        parent, element = value.origin
        unsuffixed = self._emit_child(parent, element).name
        candidates = [
            self._assign_value(
                f"None if {unsuffixed} is None else filter_by_type({unsuffixed}, "
                f"{self._bind_constant(PYTHON_TYPES[type_name])})"
            ).name
        ]
        type_names = QUANTITY_TYPES if type_name == "Quantity" else (type_name,)
        candidates += [
            self._emit_child(parent, element + get_choice_suffix(variant_type)).name for variant_type in type_names
        ]
        code = (
            "".join(f"{candidate} if {candidate} is not None else " for candidate in candidates[:-1]) + candidates[-1]
        )
        if not parent.is_root:
            code = f"flatten_collections([{', '.join(candidates)}]) if type({parent.name}) is list else {code}"
        return Value(
            self.function.assign_variable(code),
            type_name,
            None if type_name in COMPLEX_TYPES else (parent, element + get_choice_suffix(type_name)),
        )

    def _emit_resource_filter(self, value: Value, type_name: str) -> Value:
        if type_name not in RESOURCE_TYPES and type_name not in ("Resource", "DomainResource"):
            raise InvalidInputError(
                f"{type_name[:80]!r} is not a FHIR type; use one such as dateTime, Quantity or Patient"
            )
        return self._assign_value(f"filter_resources({value.name}, {self._bind_constant(type_name)})", type_name)

    def _compile_call(self, base: Node | None, token: Token, arguments: Node) -> Value:
        name, argument_nodes = unquote_token(token), arguments.children
        if name == "first" and not argument_nodes and base is not None and base.data == "union":
            return self._emit_coalesce([self.compile_node(node) for node in base.children])
        value, signature = self.compile_node(base), (name, len(argument_nodes))
        if signature in FUNCTIONS:
            template, type_name = FUNCTIONS[signature]
            names = [value.name, *(self.compile_node(node).name for node in argument_nodes)]
            code = template.format(*names, with_time=value.type in ("dateTime", "instant"))
            return self._assign_value(code, value.type if type_name == "same" else type_name)
        if signature in ITERATING_FUNCTIONS:
            template, type_name = ITERATING_FUNCTIONS[signature]
            code = template.format(
                value.name, f"{self.compile_function(argument_nodes[0], value.type)}(item, index, root)"
            )
            return self._assign_value(code, value.type if type_name == "same" else type_name)
        if signature not in SPECIAL_FUNCTIONS:
            raise InvalidInputError(_describe_unknown_function(name))
        return self._emit_special_function(name, value, argument_nodes)

    def _emit_special_function(self, name: str, value: Value, argument_nodes: list[Node]) -> Value:
        if name == "getReferenceKey":
            target_type = _get_type_name(argument_nodes[0]) if argument_nodes else None
            if target_type is not None and target_type not in RESOURCE_TYPES:
                raise InvalidInputError("expected a resource type, as in getReferenceKey(Patient)")
            return self._assign_value(f"get_reference_key({value.name}, {self._bind_constant(target_type)})", "string")
        if name == "getResourceKey":
            return Value(self._emit_child(value, "id").name, "string")
        if name == "extension":
            extensions = self._emit_extensions(value).name
            url = self._assign_value(f"get_string({self.compile_node(argument_nodes[0]).name})").name
            return self._assign_value(
                f"[item for item in to_list({extensions}) if {url} and get_member(item, 'url') == {url}]"
            )
        if name == "iif":
            calls = [f"{self.compile_function(node, value.type)}({value.name}, index, root)" for node in argument_nodes]
            return self._assign_value(
                f"{calls[1]} if to_boolean({calls[0]}) else {calls[2] if len(calls) > 2 else None}"
            )
        return self._emit_type_operator(name, value, _get_type_name(argument_nodes[0]))

    def _emit_coalesce(self, values: list[Value]) -> Value:
        """Emit `(a | b).first()`, the idiom for "a, or else b", without the union's duplicate removal."""
        result, *others = (self._emit_first(value) for value in values)
        for other in others:
            result = self.function.assign_variable(f"{other} if {result} is None else {result}")
        return Value(result, values[0].type if len({value.type for value in values}) == 1 else None)

    def _emit_first(self, value: Value) -> str:
        return self.function.assign_variable(FUNCTIONS["first", 0][0].format(value.name))


def _get_type_name(node: Any) -> str:
    if node.data not in ("member", "string"):
        raise InvalidInputError("expected the name of a type, as in ofType(Quantity) or getReferenceKey(Patient)")
    return unquote_token(node.children[-1])


def _describe_unknown_function(name: str) -> str:
    signatures = sorted({*FUNCTIONS, *ITERATING_FUNCTIONS, *SPECIAL_FUNCTIONS})
    if argument_counts := [str(count) for function_name, count in signatures if function_name == name]:
        return f"{name}() takes {' or '.join(argument_counts)} arguments; correct the call"
    return (
        f"{name[:80]}() is not supported; "
        f"use {', '.join(dict.fromkeys(function_name for function_name, _ in signatures))}"
    )
