"""The report of `moeq selftest`, as text."""

from moeq.display.text import Result, counted, labelled_lines, table


def selftest_text(result: Result) -> str:
    """Return the machine, a row for each check, what went wrong in any, and the verdict."""
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    machine = labelled_lines({"Chip": result["chip"], "Versions": versions, "Model": result["model_type"]})
    checks = result["checks"]
    failures = [
        f"{check['backend']}, {check['case']}{', EP' if check['expert_parallel'] else ''}: {check['failure']}"
        for check in checks
        if check["failure"]
    ]
    verdict = f"PASSED all {len(checks)} checks." if result["passed"] else f"FAILED {counted(len(failures), 'check')}."
    sections = [
        machine,
        table([_row(check) for check in checks]),
        "\n".join(failures),
        f"{verdict} Please send us this report either way: our only GPU is an H100.",
    ]
    return "\n\n".join(filter(None, sections))


def _row(check: Result) -> Result:
    return {
        "backend": check["backend"],
        "case": check["case"],
        "E x H x I": " x ".join(map(str, check["shape"])),
        "top-k": check["top_k"],
        "EP": "yes" if check["expert_parallel"] else "no",
        **{key: "-" if check[key] is None else f"{check[key]:.3g}" for key in ("error", "bound")},
        "result": "FAILED" if check["failure"] else "ok",
    }
