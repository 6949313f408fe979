"""What a recipe's `modules` and `dense` ask of each group of linear modules outside the routed experts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from moeq.checkpoint.module_groups import ModuleGroup, module_groups
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError, suggestion
from moeq.families import language_config
from moeq.families.roles import ABSORBED, DENSE_ROLES, Role, role_of
from moeq.formats.elements import E4M3
from moeq.formats.schemes import WHOLE, Scheme
from moeq.pipeline.recipe import ROLES, Recipe

UNKNOWN_ATTENTION = "its block has other matrices, which an engine may join with it"


@dataclass(frozen=True)
class AskedModules:
    """A source's groups of linear modules, and what a recipe asks of them."""

    groups: list[ModuleGroup]
    schemes: dict[ModuleGroup, Scheme] = field(default_factory=dict)
    """The scheme of each group that the recipe reaches."""
    by_rule: set[ModuleGroup] = field(default_factory=set)
    """Those of them that `modules` decides, and not `dense`."""
    skipped: dict[str, list[str]] = field(default_factory=dict)
    """The modules that stay as they are although the recipe reaches them, by the reason."""


def ask_modules(source: Checkpoint, recipe: Recipe) -> AskedModules:
    """Give each group that a recipe reaches the scheme of the first pattern, or else of its role, or else of `dense`.

    A group that cannot take its scheme is refused if a pattern spells out its name, and otherwise left as it is.
    """
    asked = AskedModules(module_groups(source))
    _check_patterns(asked.groups, recipe)
    for group in asked.groups:
        rule = _rule_for(group, recipe)
        if rule is None and not (recipe.dense and group.role in DENSE_ROLES):
            is_attention = group.layer is not None and role_of(group.modules[0]) == Role.ATTENTION
            if is_attention and group.role == Role.OTHER and (recipe.dense or Role.ATTENTION in recipe.modules):
                asked.skipped.setdefault(UNKNOWN_ATTENTION, []).extend(group.modules)
            continue
        if rule is None and group.role == Role.SHARED and recipe.shared_experts:
            continue  # it gets its layer's scheme, once that is chosen
        scheme = recipe.module_scheme(rule)
        reason = _unfit_reason(source, group, scheme)
        if reason is None:
            asked.schemes[group] = scheme
            if rule:
                asked.by_rule.add(group)
        elif group.role not in DENSE_ROLES or (rule and _spells_out(rule, group)):
            raise MoeqError(f"{group} cannot be {scheme}: {reason}. Change {rule!r} under `modules`.")
        else:
            asked.skipped.setdefault(reason, []).extend(group.modules)
    if recipe.dense and not asked.skipped and not any(group.role in DENSE_ROLES for group in asked.groups):
        raise MoeqError(
            f"--dense finds no attention or MLP whose names it knows in this {source.model_type} model. "
            "Leave it out, or name the modules under `modules` in a recipe."
        )
    return asked


def _rule_for(group: ModuleGroup, recipe: Recipe) -> str | None:
    """Return the key of `modules` that decides a group's scheme, if any does."""
    rules = []
    for module in group.modules:
        matching = (pattern for pattern in _patterns(recipe) if _matches(pattern, module, group.role))
        rules.append(next(matching, group.role.value if group.role in recipe.modules else None))
    by_default = recipe.module_scheme(None) if recipe.dense and group.role in DENSE_ROLES else None
    if len({recipe.module_scheme(rule) if rule else by_default for rule in rules}) > 1:
        raise MoeqError(
            f"Engines join {group} into one matmul, so they need one scheme. Give all of them the same under `modules`."
        )
    return next(filter(None, rules), None)


def _unfit_reason(source: Checkpoint, group: ModuleGroup, scheme: Scheme) -> str | None:
    """Return why no engine could run a group in `scheme`, whatever the format, or None if the group can take it."""
    if not scheme.quantized:
        return None
    spec, (block_rows, block_columns) = scheme.weights, scheme.weights.block
    if group.leaves[0] in ABSORBED and (spec.element != E4M3 or spec.granularity == "group" or scheme.static):
        return "engines fold it into its neighbours, which all of them can do only from bf16 or dynamic FP8"
    if group.role == Role.HEAD and _is_tied(source):
        return "it is tied to the embedding"
    multiple = block_columns if block_columns != WHOLE else 32 // spec.element.bits
    for _, columns in group.shapes:
        if columns % multiple:
            return f"its {columns} inputs are no multiple of {multiple}"
    for rows, _ in group.shapes[:-1]:
        if rows % (block_rows or 1):
            return f"engines would join it inside a block, since {rows} rows are no multiple of {block_rows}"
    return None


def _is_tied(source: Checkpoint) -> bool:
    return any(config.get("tie_word_embeddings") for config in (source.config, language_config(source.config)))


def _patterns(recipe: Recipe) -> list[str]:
    return [rule for rule in recipe.modules if rule not in ROLES]


def _matches(pattern: str, module: str, role: Role) -> bool:
    """Return whether a glob matches a module's whole name or its last dotted parts.

    A router, a head or a tower must be meant, so a wildcard cannot stand for the last part of its name.
    """
    if role not in DENSE_ROLES and pattern.rpartition(".")[2].lstrip("*") != module.rpartition(".")[2]:
        return False
    return fnmatchcase(module, pattern) or fnmatchcase(module, f"*.{pattern}")


def _spells_out(rule: str, group: ModuleGroup) -> bool:
    return rule not in ROLES and rule.rpartition(".")[2].lstrip("*") in group.leaves


def _check_patterns(groups: Sequence[ModuleGroup], recipe: Recipe) -> None:
    """Refuse a pattern that matches nothing, and a head that is asked for and not stored."""
    for pattern in _patterns(recipe):
        if not any(_matches(pattern, module, group.role) for group in groups for module in group.modules):
            leaves = sorted({leaf for group in groups if group.role != Role.OTHER for leaf in group.leaves})
            raise MoeqError(
                f"{pattern[:80]!r} under `modules` is no role, and as a glob it matches no linear module outside the "
                f"routed experts, which take `scheme` and `layers`. {suggestion(pattern, [*ROLES, *leaves])}"
            )
    has_head = any(group.role == Role.HEAD for group in groups)
    if Role.HEAD in recipe.modules and recipe.module_scheme(Role.HEAD).quantized and not has_head:
        raise MoeqError("This model stores no head of its own. Remove 'head' from `modules`.")
