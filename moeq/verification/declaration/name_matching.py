"""The rules by which engines match a module's name against a list in a config. No two engines use the same ones."""

import re
from collections.abc import Callable
from fnmatch import translate
from functools import cached_property

REGEX_PREFIX = "re:"
"""The prefix that makes an entry of a config's list a regular expression."""


class NameList:
    """A config's list of module names, such as `ignore`. Each method is one engine's rule for matching it."""

    def __init__(self, entries: list[str]) -> None:
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise TypeError("it must be a list of names")
        self.entries = set(entries)

    def exact(self, name: str) -> bool:
        """Return whether an entry is the module's name."""
        return name in self.entries

    def regex(self, name: str) -> bool:
        """Return whether an entry that begins with `re:` matches the start of the module's name."""
        return any(pattern.match(name) for pattern in self._regexes)

    def glob(self, name: str) -> bool:
        """Return whether an entry matches the module's whole name, with the shell's wildcards."""
        return self.exact(name) or any(pattern.match(name) for pattern in self._globs)

    def glob_of_ancestor(self, name: str) -> bool:
        """Return whether an entry matches, as a glob, the module or one that holds it."""
        return any(self.glob(ancestor) for ancestor in ancestors(name))

    def glob_of_part(self, name: str) -> bool:
        """Return whether an entry matches, as a glob, one dotted part of the module's name."""
        return any(self.glob(part) for part in name.split("."))

    def substring(self, name: str) -> bool:
        """Return whether an entry is any piece of the module's name, so `layers.1` catches layer 10."""
        return any(entry in name for entry in self.entries)

    def last_parts(self, name: str) -> bool:
        """Return whether an entry is the last dotted parts of the module's name."""
        parts = name.split(".")
        return any(self.exact(".".join(parts[start:])) for start in range(len(parts)))

    def any_parts(self, name: str) -> bool:
        """Return whether an entry is a run of dotted parts of the module's name, such as `self_attn`."""
        return any(self.last_parts(ancestor) for ancestor in ancestors(name))

    def one_expert(self, name: str) -> bool:
        """Return whether an entry names something inside a layer's `experts`, which engines take for all of them."""
        return name.endswith(".experts") and any(entry.startswith(f"{name}.") for entry in self.entries)

    def mention_of_experts(self, name: str) -> bool:
        """Return whether the module is part of the experts, and an entry holds its name anywhere in it."""
        return "experts" in name and any(name in entry for entry in self.entries)

    def regex_or_ending(self, name: str) -> bool:
        """Return whether an entry matches the module's name up to a dot as a regex, or is that name's ending."""
        return any(pattern.match(name) for pattern in self._up_to_a_dot) or name.endswith(tuple(self.entries))

    def linear_class(self, name: str) -> bool:
        """Return whether an entry is `Linear`, the class of every linear module."""
        return self.exact("Linear")

    @cached_property
    def _regexes(self) -> list[re.Pattern[str]]:
        return [
            re.compile(entry.removeprefix(REGEX_PREFIX)) for entry in self.entries if entry.startswith(REGEX_PREFIX)
        ]

    @cached_property
    def _globs(self) -> list[re.Pattern[str]]:
        return [re.compile(translate(entry)) for entry in self.entries if re.search(r"[*?\[]", entry)]

    @cached_property
    def _up_to_a_dot(self) -> list[re.Pattern[str]]:
        return [re.compile(rf"(?:{entry})(?:(?<=\.)|(?=\.|$))") for entry in self.entries]


MatchRule = Callable[[NameList, str], bool]
"""A method of `NameList` that says whether the list takes in a module's name."""


def ancestors(name: str) -> list[str]:
    """Return a module's name and those of the modules that hold it, innermost first."""
    return [name.rsplit(".", cuts)[0] for cuts in range(name.count(".") + 1)]
