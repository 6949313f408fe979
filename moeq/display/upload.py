"""The result of `upload`."""

from moeq.display.text import Result, counted
from moeq.progress import size_text


def uploaded(result: Result) -> str:
    verb, deleted = "Would upload" if result["dry_run"] else "Uploaded", result["deleted"]
    lines = [f"{verb} {counted(len(result['files']), 'file')}, {size_text(result['bytes'])}, to {result['url']}"]
    lines += [f"Stale files {'to remove' if result['dry_run'] else 'removed'}: {', '.join(deleted)}"] * bool(deleted)
    return "\n".join([*lines, "", result["card"]] if result["dry_run"] else lines)
