"""Escaping of untrusted text for display on a terminal."""

lazy from rich.text import Text


def escape_unprintable(text: object) -> str:
    """Escape control and bidirectional characters, which could hide or forge output. Keep newlines and tabs."""
    lines = str(text).replace("\r\n", "\n").split("\n")
    return "\n".join(line if line.isprintable() else "".join(map(_escape_character, line)) for line in lines)


def _escape_character(character: str) -> str:
    return character if character.isprintable() or character == "\t" else ascii(character)[1:-1]


def to_safe_text(text: object, style: str = "") -> Text:
    """Return `text` as a Rich Text with unprintable characters escaped and no markup interpreted."""
    return Text(escape_unprintable(text), style=style)
