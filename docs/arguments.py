"""Make the table of docs/arguments.md again, from Dreamer's docstring and the presets: python docs/arguments.py"""

import inspect
import re
from pathlib import Path
from typing import Any

from sb3_dreamer import Dreamer
from sb3_dreamer.config.presets import PRESETS

PAGE = Path(__file__).with_suffix(".md")
COLUMNS = ("MlpPolicy", "dreamer-v1", "dreamer-v2", "dreamer-v3")


def table() -> str:
    """Give a row for each argument."""
    lines = [
        f"| Argument | Meaning | {' | '.join(f'`{name}`' for name in COLUMNS)} |",
        "|---" * (2 + len(COLUMNS)) + "|",
    ]
    for name, text in re.findall(r":param (\w+): (.*(?:\n {4}.*)*)", inspect.getdoc(Dreamer) or ""):
        meaning = " ".join(text.replace("``", "`").split())
        meaning = re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", meaning)
        values = (_shown(PRESETS[preset].settings.get(name)) for preset in COLUMNS)
        lines.append(f"| `{name}` | {meaning} | {' | '.join(values)} |")
    return "\n".join(lines) + "\n"


def with_table(page: str) -> str:
    """Fill the table in."""
    return re.sub(r"(?s)(?<=<!-- arguments -->\n).*(?=<!-- end -->)", lambda _: table(), page)


def _shown(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
