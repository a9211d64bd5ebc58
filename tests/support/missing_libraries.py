"""A pytest plugin that makes sure that no test is skipped in silence for want of a library.

Tests take their optional libraries from `pytest.importorskip`. With `--require-libraries`, which
the whole suite's targets pass, such a skip is a failure. Otherwise the run ends with a notice.
"""

import re

import pytest


def missing_library(report):
    """Returns the name of the library for want of which a test or a file was skipped, or None."""
    found = report.skipped and re.search(r"could not import '([\w.]+)'", str(report.longrepr[2]))
    return found[1] if found else None


def enforce(config, report):
    if hasattr(report, "wasxfail") or not config.getoption("require_libraries"):
        return report
    if missing_library(report):
        report.outcome, report.longrepr = "failed", f"--require-libraries: {report.longrepr[2]}"
    return report


def pytest_addoption(parser):
    parser.addoption(
        "--require-libraries",
        action="store_true",
        help="fail a test that would be skipped because a library is missing",
    )


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return enforce(collector.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return enforce(item.config, (yield))


def pytest_terminal_summary(terminalreporter):
    names = set(map(missing_library, terminalreporter.stats.get("skipped", []))) - {None}
    if names:
        notice = f"Tests were skipped for want of {', '.join(sorted(names))}: run `make setup`."
        terminalreporter.write_line(notice, yellow=True)
