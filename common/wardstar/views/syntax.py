"""Parser from FHIRPath text to a syntax tree."""

import re
from functools import cache
from typing import Any

lazy from lark import Lark, Tree, UnexpectedInput

from wardstar.errors import InvalidInputError

MAX_DEPTH = 100

type Node = "Tree[Any]"

_GRAMMAR = r"""
?implication: disjunction | implication IMPLIES disjunction -> binary
?disjunction: conjunction | disjunction (OR | XOR) conjunction -> binary
?conjunction: membership  | conjunction AND membership -> binary
?membership:  equality    | membership (IN | CONTAINS) equality -> binary
?equality:    ordering    | equality EQUALITY ordering -> binary
?ordering:    union       | ordering ORDER union -> binary
?union:       typed ("|" typed)*
?typed:       sum         | typed (IS | AS) NAME ("." NAME)? -> type_test
?sum:         product     | sum (PLUS | MINUS | AMPERSAND) product -> binary
?product:     signed      | product (TIMES | DIVIDE | DIV | MOD) signed -> binary
?signed:      path        | (PLUS | MINUS) signed -> sign
?path: this
     | [path "."] NAME -> member
     | [path "."] NAME "(" arguments ")" -> call
     | path "[" implication "]" -> index
     | "(" implication ")"
     | "%" (NAME | STRING) -> variable
     | "{" "}" -> nothing
     | (TRUE | FALSE) -> boolean
     | STRING -> string
     | NUMBER -> number
     | MOMENT -> moment
this: "$this"
arguments: (implication ("," implication)*)?

IMPLIES: /implies\b/
OR: /or\b/
XOR: /xor\b/
AND: /and\b/
IN: /in\b/
CONTAINS: /contains\b/
IS: /is\b/
AS: /as\b/
DIV: /div\b/
MOD: /mod\b/
TRUE.2: /true\b/
FALSE.2: /false\b/
EQUALITY: "=" | "!="
ORDER: "<=" | ">=" | "<" | ">"
PLUS: "+"
MINUS: "-"
AMPERSAND: "&"
TIMES: "*"
DIVIDE: "/"
NAME: /[A-Za-z_][A-Za-z0-9_]*/ | /`([^`\\]|\\.)*`/
STRING: /'([^'\\]|\\.)*'/
NUMBER: /[0-9]{1,28}(\.[0-9]{1,28})?/
MOMENT: /@(\d{4}(-\d\d){0,2}|(?=T))(T(\d\d(:\d\d(:\d\d(\.\d+)?)?)?(Z|[+-]\d\d:\d\d)?)?)?/
COMMENT.2: /\/\/[^\n]*/ | /\/\*(.|\n)*?\*\//
%ignore COMMENT
%ignore /\s+/
"""
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f"}


@cache
def _get_parser() -> Lark:
    return Lark(_GRAMMAR, start="implication", parser="lalr")


def parse_fhirpath(text: str) -> Node:
    """Parse `text`. Raise InvalidInputError on a syntax error or a tree deeper than MAX_DEPTH."""
    try:
        tree = _get_parser().parse(text)
    except UnexpectedInput as error:
        token = getattr(error, "token", None)
        if token is not None and token.type == "$END":
            raise InvalidInputError("the FHIRPath ends too early; complete it, and close every bracket") from None
        start = error.pos_in_stream or 0
        raise InvalidInputError(
            f"cannot read the FHIRPath at character {start + 1}, {text[start : start + 20]!r}; "
            "put text in 'single quotes', and see docs/views.md for the operators"
        ) from None
    level = [tree]
    for _ in range(MAX_DEPTH):
        if not (level := [child for node in level for child in node.children if isinstance(child, Tree)]):
            return tree
    raise InvalidInputError(
        f"the FHIRPath is more than {MAX_DEPTH} steps deep; write a long `or` as `code in ('a' | 'b')`"
    )


def unquote_token(token: Any) -> str:
    """Return the value of an identifier or string token, with its quotes removed and escapes decoded."""
    if token[0] not in "'`":
        return str(token)
    text = re.sub(r"\\(u[0-9a-fA-F]{4}|.)", _decode_escape, token[1:-1])
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise InvalidInputError("a \\u escape is an unpaired surrogate; add the other half of the pair") from None


def _decode_escape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPES.get(code, code)
