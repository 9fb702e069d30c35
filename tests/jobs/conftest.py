import pytest
from nbformat.v4 import new_notebook


@pytest.fixture(autouse=True)
def skip_step_rendering(request, monkeypatch):
    """Save each run's notebook and report without its steps, which take a third of a job's time.

    A test that reads either file, even to assert what is absent, needs the `full_report` marker.
    """
    if not request.node.get_closest_marker("full_report"):
        monkeypatch.setattr("opslib.jobs.base.Job._build_notebook", lambda _: new_notebook())
