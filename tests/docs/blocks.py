"""Discovery of the documentation pages, and parsing of their fenced code blocks."""

import re
from dataclasses import dataclass

from support.requirements import REPOSITORY_ROOT

PAGES = ["README.md", *sorted(str(path.relative_to(REPOSITORY_ROOT)) for path in REPOSITORY_ROOT.glob("docs/**/*.md"))]

_FENCE_PATTERN = r"^(?P<indent> *)(?P<fence>```+|~~~+)(?P<language>.*)\n(?P<text>(?:.*\n)*?) *(?P=fence)$"
_FILE_NAME_PATTERN = r"`([\w-]+\.(?:py|yaml|json))`:\s*\Z"


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str
    file: str | None = None
    """The name under which to save the block, if the preceding sentence ends in "`NAME.yaml`:"."""

    @property
    def commands(self):
        """The commands of a shell block, with continuation lines joined and comments removed."""
        lines = (re.sub(r"(^|\s)# .*", "", line).strip() for line in self.text.replace("\\\n", "").splitlines())
        return [line for line in lines if line]


def read_page(page):
    return (REPOSITORY_ROOT / page).read_text(encoding="utf-8")


def parse_blocks(page):
    text, blocks = read_page(page), []
    for match in re.finditer(_FENCE_PATTERN, text, re.MULTILINE):
        preceding_text = text[: match.start()]
        body = re.sub(f"(?m)^{match['indent']}", "", match["text"])
        file_name_match = re.search(_FILE_NAME_PATTERN, preceding_text)
        blocks.append(
            Block(page, preceding_text.count("\n") + 1, match["language"], body, file_name_match and file_name_match[1])
        )
    return blocks


def find_inline_code(page):
    return re.findall(r"`([^`]+)`", re.sub(_FENCE_PATTERN, "", read_page(page), flags=re.MULTILINE))
