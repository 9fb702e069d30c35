import io
import re
import sys

from opslib.runtime.progress import ProgressBar
from tests.support.kernels import start_kernel

PROGRESS_SCRIPT = """
import time
from opslib.runtime.progress import ProgressBar
progress = ProgressBar()
progress("documents", 0, 2000)
time.sleep(0.15)
progress("documents", 1000, 2000)
progress.close()
"""


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_on_terminal_shows_remaining_time_then_clears(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())

    exec(PROGRESS_SCRIPT)

    *_, halfway, erased, _ = terminal.getvalue().split("\r")
    assert re.match(r"documents:  50% .* 1,000 of 2,000, \d\d:\d\d remaining", halfway)
    assert erased.isspace()


def test_progress_without_terminal_prints_nothing(capsys):
    progress = ProgressBar()
    progress("documents", 1, 2000)
    progress.close()

    assert capsys.readouterr() == ("", "")


def test_progress_in_kernel_appears_only_when_interactive():
    def collect_outputs(kernel, *, is_interactive):
        messages = []
        kernel.execute_interactive(
            PROGRESS_SCRIPT, allow_stdin=is_interactive, output_hook=messages.append
        )
        return [m["content"]["data"]["text/plain"] for m in messages if "data" in m["content"]]

    with start_kernel() as kernel:
        in_jupyterlab, in_papermill = (
            collect_outputs(kernel, is_interactive=True),
            collect_outputs(kernel, is_interactive=False),
        )

    assert any("1,000 of 2,000" in line for line in in_jupyterlab)
    assert (in_jupyterlab[-1], in_papermill) == ("", [])
