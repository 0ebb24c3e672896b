"""MkDocs calls these while it builds the site."""

import re
from typing import Any

from latex2mathml.converter import convert


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Drop the links to source files, and turn formulas into MathML, which needs no script."""
    markdown = re.sub("<!-- repository -->.*?<!-- /repository -->", "", markdown, flags=re.DOTALL)
    return re.sub(
        r"^\$\$(.*?)\$\$$",
        lambda formula: f"<div>{convert(formula[1], display='block')}</div>",
        markdown,
        flags=re.DOTALL | re.MULTILINE,
    )
