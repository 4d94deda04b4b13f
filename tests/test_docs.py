"""The docs agree with the code and with each other."""

import re
import runpy

from helpers.scenes import ROOT

RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!https:)([^)#]+)")


def test_settings_page_is_current():
    tool = runpy.run_path(str(ROOT / "tools/settings_page.py"))
    assert tool["PAGE_PATH"].read_text("utf-8") == tool["format_page"](), "Run `python tools/settings_page.py`."


def test_every_relative_link_names_a_file():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    targets = [page.parent / link for page in pages for link in RELATIVE_LINK_PATTERN.findall(page.read_text("utf-8"))]
    assert targets
    assert [target for target in targets if not target.exists()] == []
