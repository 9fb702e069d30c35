import logging
from contextlib import contextmanager

import pytest


@contextmanager
def capture_logs(caplog):
    """Send opslib's warnings to `caplog`, even after a job has turned off their propagation."""
    with pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.WARNING, "opslib"):
        patch.setattr(logging.getLogger("opslib"), "propagate", True)
        yield
