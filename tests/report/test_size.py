from dataclasses import replace

from opslib.cli import main
from tests.support.environment import SMALL
from tests.support.processes import get_only_run


def test_reconcile_with_5000_findings_saves_bounded_files(create_environment):
    size = replace(SMALL, comments=5000, periods=40, largest_period=500)
    create_environment(shape=size).seed_mirror("projects", "notifications", "commentPeriods")

    assert main(["reconcile", "--comments"]) == 3

    directory = get_only_run()
    assert (directory / "findings.csv").read_text().count(",comments,eagleOnly,") == 5000
    for name, max_bytes in {"reconcile.ipynb": 1_000_000, "report.html": 1_000_000}.items():
        assert "5,000" in (directory / name).read_text()
        assert (directory / name).stat().st_size < max_bytes
    assert "This table has only" not in (directory / "report.html").read_text()
