import re
from pathlib import Path

import pytest

from sb3_dreamer import Dreamer
from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.presets import PRESETS, SIZES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    learn = Dreamer.learn
    monkeypatch.setattr(
        Dreamer, "learn", lambda model, total=None, *args, **kwargs: learn(model, 1100, *args, **kwargs)
    )
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(snippet, {})
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_preset_size_and_network_setting_is_described():
    text = (ROOT / "docs" / "settings.md").read_text()
    assert [name for name in [*PRESETS, *SIZES, *Architecture.names()] if f"`{name}`" not in text] == []
