"""FHIRPath operators and functions as code templates over `runtime`, each with its result type.

{0} is the input or left operand, and the arguments follow. The result type "same" means the input's type.
"""

Operation = tuple[str, str | None]

# Three-valued logic, with None for unknown.
LOGICAL_OPERATORS = {
    "and": "False if {0} is False or {1} is False else {0} and {1}",
    "or": "True if {0} or {1} else None if {0} is None else {1}",
    "xor": "None if {0} is None or {1} is None else {0} != {1}",
    "implies": "True if {0} is False or {1} else {0} and {1}",
}

_BOTH_STRINGS = "{as_text} and type({0}) is type({1}) is str"

OPERATORS: dict[str, Operation] = {
    "=": ("{0} == {1} if " + _BOTH_STRINGS + " else are_equal({0}, {1}, {as_text})", "boolean"),
    "!=": (
        "{0} != {1} if " + _BOTH_STRINGS + " else call_strict(operator.not_, are_equal({0}, {1}, {as_text}))",
        "boolean",
    ),
    "in": ("{0} == {1} if " + _BOTH_STRINGS + " else is_member({0}, {1}, {as_text})", "boolean"),
    "contains": ("is_member({1}, {0}, {as_text})", "boolean"),
    "<": ("compare_values({0}, {1}, operator.lt)", "boolean"),
    "<=": ("compare_values({0}, {1}, operator.le)", "boolean"),
    ">": ("compare_values({0}, {1}, operator.gt)", "boolean"),
    ">=": ("compare_values({0}, {1}, operator.ge)", "boolean"),
    "+": ("apply_arithmetic({0}, {1}, operator.add)", None),
    "-": ("apply_arithmetic({0}, {1}, operator.sub)", None),
    "*": ("apply_arithmetic({0}, {1}, operator.mul)", None),
    "/": ("apply_arithmetic({0}, {1}, operator.truediv)", "decimal"),
    "div": ("apply_arithmetic({0}, {1}, operator.floordiv)", "integer"),
    "mod": ("apply_arithmetic({0}, {1}, operator.mod)", None),
    "&": ("join_strings([get_single({0}), get_single({1})], None) or ''", "string"),
}

# Keyed by name and argument count.
FUNCTIONS: dict[tuple[str, int], Operation] = {
    ("exists", 0): ("bool(to_list({0}))", "boolean"),
    ("empty", 0): ("not to_list({0})", "boolean"),
    ("count", 0): ("len(to_list({0}))", "integer"),
    ("not", 0): ("not {0} if type({0}) is bool else call_strict(operator.not_, to_boolean({0}))", "boolean"),
    ("first", 0): ("get_first({0}) if type({0}) is list else {0}", "same"),
    ("last", 0): ("to_list({0})[-1:]", "same"),
    ("tail", 0): ("to_list({0})[1:]", "same"),
    ("single", 0): ("get_single({0})", "same"),
    ("skip", 1): ("to_list({0})[max(get_integer({1}) or 0, 0) :]", "same"),
    ("take", 1): ("to_list({0})[: max(get_integer({1}) or 0, 0)]", "same"),
    ("distinct", 0): ("remove_duplicates({0})", "same"),
    ("union", 1): ("remove_duplicates(flatten_collections([{0}, {1}]))", None),
    ("combine", 1): ("{0} if {1} is None else flatten_collections([{0}, {1}])", None),
    ("join", 0): ("join_strings({0}, None)", "string"),
    ("join", 1): ("join_strings({0}, {1})", "string"),
    ("lowBoundary", 0): ("compute_boundary({0}, False, {with_time})", None),
    ("highBoundary", 0): ("compute_boundary({0}, True, {with_time})", None),
    ("toString", 0): ("None if {0} is None else to_string({0})", "string"),
    ("length", 0): ("call_strict(len, get_string({0}))", "integer"),
    ("lower", 0): ("call_strict(str.lower, get_string({0}))", "string"),
    ("upper", 0): ("call_strict(str.upper, get_string({0}))", "string"),
    ("startsWith", 1): ("call_strict(str.startswith, get_string({0}), get_string({1}))", "boolean"),
    ("endsWith", 1): ("call_strict(str.endswith, get_string({0}), get_string({1}))", "boolean"),
    ("contains", 1): ("call_strict(operator.contains, get_string({0}), get_string({1}))", "boolean"),
    ("substring", 1): ("get_substring({0}, {1}, None)", "string"),
    ("substring", 2): ("get_substring({0}, {1}, {2})", "string"),
}

# In these templates, {1} is the argument evaluated on `item`.
ITERATING_FUNCTIONS: dict[tuple[str, int], Operation] = {
    ("where", 1): ("[item for item in to_list({0}) if to_boolean({1})]", "same"),
    ("select", 1): ("flatten_collections({1} for item in to_list({0}))", None),
    ("exists", 1): ("any(to_boolean({1}) for item in to_list({0}))", "boolean"),
    ("all", 1): ("all(to_boolean({1}) for item in to_list({0}))", "boolean"),
}

# These have no template; the compiler generates their code directly.
SPECIAL_FUNCTIONS = {
    ("ofType", 1),
    ("as", 1),
    ("is", 1),
    ("extension", 1),
    ("getResourceKey", 0),
    ("getReferenceKey", 0),
    ("getReferenceKey", 1),
    ("iif", 2),
    ("iif", 3),
}
