"""A griffe extension that shows the examples in docstrings as code."""

import re
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            example = r"(?m)^>>> .*(\n.+)*"
            obj.docstring.value = re.sub(example, r"```pycon\n\g<0>\n```", obj.docstring.value)
