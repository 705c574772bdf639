"""`pytest test/conformance --all` runs every sample in every dtype, and prints the counts."""

from collections import Counter, defaultdict


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("all", False):
        return
    agreed, exceptions = defaultdict(Counter), Counter()
    for report in terminalreporter.stats.get("passed", []):
        for name, value in report.user_properties:
            if name == "agreed":
                op, kind, count = value
                agreed[op][kind] += count
            elif name == "exceptions":
                exceptions.update(value)
    terminalreporter.section("samples that agree with eager")
    for op, counts in [*sorted(agreed.items()), ("total", sum(agreed.values(), Counter()))]:
        terminalreporter.line(f"{op:32}" + ", ".join(f"{n} {kind}" for kind, n in counts.items()))
    terminalreporter.section("of these, compared with a stand-in")
    for reason, count in exceptions.most_common():
        terminalreporter.line(f"{count:6} {reason}")
