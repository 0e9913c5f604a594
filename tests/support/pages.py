"""The manual's snippets, for the tests that run them."""

import re

from tests.support.stack import ROOT


def snippets(page, language):
    """`page` is a path from the top of the project."""
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )
