"""The rules by which engines match a module's name against a list in a config. No two engines use the same ones."""

import re
from collections.abc import Callable
from fnmatch import translate
from functools import cached_property

REGEX = "re:"


class NameList:
    """A list such as `ignore`, `exclude` or `modules_to_not_convert`. Each method is one rule for matching it."""

    def __init__(self, entries: list[str]) -> None:
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise TypeError("it must be a list of names")
        self.entries = set(entries)

    def exact(self, name: str) -> bool:
        """An entry is the name."""
        return name in self.entries

    def regex(self, name: str) -> bool:
        """An entry that begins with `re:` matches the start of the name."""
        return any(pattern.match(name) for pattern in self._regexes)

    def glob(self, name: str) -> bool:
        """An entry matches the whole name, with the shell's wildcards."""
        return self.exact(name) or any(pattern.match(name) for pattern in self._globs)

    def glob_of_ancestor(self, name: str) -> bool:
        """An entry matches, as a glob, the module or one that holds it."""
        return any(self.glob(ancestor) for ancestor in ancestors(name))

    def glob_of_part(self, name: str) -> bool:
        """An entry matches, as a glob, one of the name's dotted parts."""
        return any(self.glob(part) for part in name.split("."))

    def substring(self, name: str) -> bool:
        """An entry is any piece of the name, so `layers.1` catches layer 10."""
        return any(entry in name for entry in self.entries)

    def last_parts(self, name: str) -> bool:
        """An entry is the name's last dotted parts."""
        parts = name.split(".")
        return any(self.exact(".".join(parts[start:])) for start in range(len(parts)))

    def any_parts(self, name: str) -> bool:
        """An entry is a run of the name's dotted parts, such as `self_attn`."""
        return any(self.last_parts(ancestor) for ancestor in ancestors(name))

    def one_expert(self, name: str) -> bool:
        """An entry names something inside a layer's `experts`, which engines take for all of them."""
        return name.endswith(".experts") and any(entry.startswith(f"{name}.") for entry in self.entries)

    def mention_of_experts(self, name: str) -> bool:
        """An entry holds the name anywhere in it, which is tried only for experts."""
        return "experts" in name and any(name in entry for entry in self.entries)

    def regex_or_ending(self, name: str) -> bool:
        """An entry, read as a regex, matches the name up to a dot; or the name ends with it."""
        return any(pattern.match(name) for pattern in self._up_to_a_dot) or name.endswith(tuple(self.entries))

    def linear_class(self, name: str) -> bool:
        """An entry is the class of every linear module."""
        return self.exact("Linear")

    @cached_property
    def _regexes(self) -> list[re.Pattern[str]]:
        return [re.compile(entry.removeprefix(REGEX)) for entry in self.entries if entry.startswith(REGEX)]

    @cached_property
    def _globs(self) -> list[re.Pattern[str]]:
        return [re.compile(translate(entry)) for entry in self.entries if re.search(r"[*?\[]", entry)]

    @cached_property
    def _up_to_a_dot(self) -> list[re.Pattern[str]]:
        return [re.compile(rf"(?:{entry})(?:(?<=\.)|(?=\.|$))") for entry in self.entries]


Rule = Callable[[NameList, str], bool]


def ancestors(name: str) -> list[str]:
    """The name and those of the modules that hold it, innermost first."""
    return [name.rsplit(".", cuts)[0] for cuts in range(name.count(".") + 1)]
