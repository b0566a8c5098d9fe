import re
import runpy
from pathlib import Path

import pytest
import yaml

from tests.support.commands import command

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_configuration_page_is_what_make_docs_writes():
    page = runpy.run_path(str(ROOT / "scripts" / "configuration_page.py"))["page"]()
    assert (ROOT / "docs" / "configuration.md").read_text() == page + "\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_readmes_run_passes_check():
    document = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1])
    preset = document["model"]["path"].removeprefix("Qwen/")
    assert "on 32 ranks" in command("check", document, {"model": {"path": preset}}).succeeded().out
