"""MkDocs calls these while it builds the site."""

import re
from typing import Any


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Drop the links to source files, which serve only a reader in the repository."""
    return re.sub("<!-- repository -->.*?<!-- /repository -->", "", markdown, flags=re.DOTALL)
