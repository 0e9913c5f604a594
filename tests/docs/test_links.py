"""Every link in the manual leads to a file, and to a heading in it if it names one."""

import re
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support.stack import ROOT

MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, ROOT / "examples/README.md"]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    blocks = tokens(page)
    titles = [blocks[at + 1] for at, block in enumerate(blocks) if block.type == "heading_open"]
    texts = ["".join(part.content for part in title.children) for title in titles]
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def links(page):
    """The file and the anchor of each link or image that stays within the project."""
    for part in (part for block in tokens(page) for part in block.children or ()):
        if (target := part.attrGet("href") or part.attrGet("src")) and not (url := urlsplit(target)).scheme:
            yield (page.parent / unquote(url.path)).resolve() if url.path else page, url.fragment


def broken_links(page):
    return [
        (file.name, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_link_is_broken(page):
    assert broken_links(page) == []


def test_a_missing_file_and_a_missing_heading_are_both_found(tmp_path):
    (page := tmp_path / "page.md").write_text("## A model's `id`\n[a](#a-models-id) [b](#gone) ![c](gone.png)\n")

    assert broken_links(page) == [("page.md", "gone"), ("gone.png", "")]


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in MANUAL} <= {file for file, _ in links(ROOT / "README.md")}
