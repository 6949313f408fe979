"""The declaration check of the formats that give modules their schemes by patterns of names."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECORD
from moeq.errors import MoeqError
from moeq.json_types import Json
from moeq.verification.declaration import declared_schemes
from moeq.verification.declaration.declared_schemes import Declaration, declarations_of
from moeq.verification.declaration.engine_lookup import (
    EngineLookup,
)
from moeq.verification.declaration.name_matching import NameList
from moeq.verification.declaration.stored_modules import StoredModule, stored_modules

RESTORE_ADVICE = "Restore the file that came with these weights."


@dataclass(frozen=True)
class PatternCheck:
    """The check of a format that gives modules their schemes by patterns, less a list of unquantized ones."""

    unquantized_keys: tuple[str, ...]
    """The config keys that may hold the list of unquantized modules. The first that is filled counts."""
    lookups: tuple[EngineLookup, ...]
    """The way in which each engine that reads the format looks modules up."""
    mismatch: Callable[[Declaration, Json, StoredModule], str | None]
    """A function that says how a config's entry fails to describe a quantized module, if it does."""
    entry: Callable[[Json, str], Json | None] = declared_schemes.the_one_scheme
    """A function that finds the part of a config that gives a named module its scheme, if any does."""
    quantizes_head: bool = True
    """Whether engines quantize `lm_head` unless the config lists it as unquantized."""

    def __call__(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Yield a message for each fault of a checkpoint's declarations, with the engines that would meet it.

        moeq's own output must be right for every engine. Another tool's may have been written for just one.
        """
        modules = stored_modules(checkpoint, self.quantizes_head)
        written_by_moeq = (checkpoint.folder / RECORD).exists()
        for declaration in declarations_of(checkpoint):
            engines_by_fault: dict[str, list[str]] = {}
            suits_an_engine = False
            for lookup in self.lookups:
                faults = self._faults(declaration, lookup, modules)
                if not faults:
                    suits_an_engine = True
                for fault in faults:
                    engines_by_fault.setdefault(fault, []).append(lookup.engine)
            if suits_an_engine and not written_by_moeq:
                continue
            for fault, engines in engines_by_fault.items():
                yield f"In {declaration.where}, as read by {', '.join(engines)}: {fault}. {RESTORE_ADVICE}"

    def _faults(self, declaration: Declaration, lookup: EngineLookup, modules: list[StoredModule]) -> list[str]:
        """Return a phrase for each way in which one engine would misread a declaration."""
        config = declaration.config
        names_by_fault: dict[str, list[str]] = {}
        key = next((key for key in self.unquantized_keys if config.get(key)), self.unquantized_keys[-1])
        try:
            listed = NameList(config.get(key) or [])
            for module in modules:
                if fault := self._module_fault(declaration, lookup, key, listed, module):
                    names_by_fault.setdefault(fault, []).append(module.name)
            module_faults = [f"{subject_phrase(names)} {fault}" for fault, names in names_by_fault.items()]
            return [*lookup.unmet_needs(config), *module_faults]
        except (re.error, MoeqError, KeyError, TypeError, ValueError, AttributeError) as error:  # configs are free-form
            return [f"`{key}` or a scheme cannot be read ({type(error).__name__}: {error})"]

    def _module_fault(
        self, declaration: Declaration, lookup: EngineLookup, key: str, listed: NameList, module: StoredModule
    ) -> str | None:
        """Return how one engine would build a module otherwise than it is stored, if it would."""
        judged: list[Json] = []
        for name in lookup.names(module):
            if lookup.excludes(listed, module, name):
                if module.scheme:
                    return f"stored as {module.scheme}, but `{key}` leaves it unquantized"
                continue
            entry = self.entry(declaration.config, name)
            if entry is None:
                if module.scheme:
                    return f"stored as {module.scheme}, but nothing gives it a scheme"
                if lookup.needs_every_module:
                    return f"given no scheme, and missing from `{key}`"
            elif module.scheme is None:
                return f"stored unquantized, but given a scheme and missing from `{key}`"
            elif entry not in judged:
                judged.append(entry)
                if mismatch := self.mismatch(declaration, entry, module):
                    return mismatch
        return None


def subject_phrase(names: list[str]) -> str:
    """Return the start of a sentence about some modules, such as "q_proj (like 3 more) is"."""
    if len(names) == 1:
        return f"{names[0]} is"
    return f"{names[0]} (like {len(names) - 1:,} more) is"
