import re

import pytest

from docs.blocks import PAGES, read_page
from support.requirements import REPOSITORY_ROOT


@pytest.mark.parametrize("page", sorted({*PAGES, *(path.name for path in REPOSITORY_ROOT.glob("*.md"))}))
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = (REPOSITORY_ROOT / page).parent / path if path else REPOSITORY_ROOT / page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", read_page(target), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, f"{path}#{anchor}"
