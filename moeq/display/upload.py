"""The result of `upload`, as text."""

from collections import Counter
from collections.abc import Sequence

from moeq.display.text import Result, counted, size_text


def upload_text(result: Result) -> str:
    """Return what `moeq upload` prints: what was sent, what was not, and who can see it.

    A dry run also shows each file, and before all else the card, which is long.
    """
    dry_run = result["dry_run"]
    total = f"{counted(len(result['files']), 'file')}, {size_text(result['bytes'])}"
    lines = [
        _outcome(result, total),
        f"Visibility: {'private' if result['private'] else 'public'}, since {result['visibility_reason']}",
    ]
    if result["tag"]:
        lines.append(f"Tag: {result['tag']}")
    if dry_run:
        lines += _section("To send", result["files"])
    lines += _section("Held back (--include sends one)", _by_folder(result["held_back"]))
    lines += _section("Stale files to remove" if dry_run else "Stale files removed", result["deleted"])
    lines += _section("Others' files to overwrite" if dry_run else "Others' files overwritten", result["overwritten"])
    if dry_run:
        lines = [result["card"], *lines]
    return "\n".join(lines)


def _outcome(result: Result, total: str) -> str:
    """Return the line that says where the files went, or would go."""
    if not result["create_pr"]:
        return f"{'Would upload' if result['dry_run'] else 'Uploaded'} {total}, to {result['url']}"
    if result["dry_run"]:
        return f"Would propose {total}, in a pull request to {result['url']}"
    if result["pull_request"]:
        return f"Proposed {total}, in {result['pull_request']}"
    return f"Opened no pull request, since {result['url']} already holds these {total}"


def _section(title: str, names: Sequence[str]) -> list[str]:
    if not names:
        return []
    return [f"{title}:", *(f"  {name if name.isprintable() else ascii(name)}" for name in names)]


def _by_folder(names: Sequence[str]) -> list[str]:
    """Return the names, with one line for all the files of a subfolder that has several."""
    counts = Counter(name.partition("/")[0] for name in names)
    lines = []
    for name in names:
        top = name.partition("/")[0]
        lines.append(name if counts[top] == 1 else f"{top}/ ({counted(counts[top], 'file')})")
    return list(dict.fromkeys(lines))
