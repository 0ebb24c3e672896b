"""The griffe extensions that shape the API reference."""

import re
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    """Show the examples in docstrings as code."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            example = r"(?m)^>>> .*(\n.+)*"
            obj.docstring.value = re.sub(example, r"```pycon\n\g<0>\n```", obj.docstring.value)


class HideEngineMethods(griffe.Extension):
    """Leave out the methods by which built-in models and families serve the engine.

    `Model` and `Family` document the protocol once. The rest of those methods are private.
    """

    for_users = frozenset({"interval", "name", "parts", "uniquenesses"})

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.path.startswith("jaxprob.models."):
            for name, member in list(cls.members.items()):
                is_method = member.is_function or "property" in member.labels
                if is_method and name not in self.for_users and not name.startswith("_"):
                    cls.del_member(name)
