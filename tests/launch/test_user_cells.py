"""`opslib run` runs the cells that papermill runs, and renders their outputs."""

import re
from pathlib import Path

from tests.support.processes import get_only_run
from tests.support.user_notebooks import run_user_notebook

SVG = '<svg xmlns="http://www.w3.org/2000/svg"><circle r="4321"/></svg>'
WIDGET_STATE = {
    "version_major": 2,
    "version_minor": 0,
    "state": {
        "a1": {
            "model_name": "HTMLModel",
            "model_module": "@jupyter-widgets/controls",
            "model_module_version": "2.0.0",
            "state": {"value": "Text from an earlier run"},
        }
    },
}


def test_run_cell_without_execution_count_then_sys_exit_0_stops_and_exits_0():
    exit_code = run_user_notebook(
        "import sys",
        "open('cell-before-exit', 'w').close()",
        "sys.exit(0)",
        "open('cell-after-exit', 'w').close()",
        edit=lambda notebook: notebook["cells"][1].pop("execution_count"),
    )

    assert (exit_code, list(Path().glob("cell-*"))) == (0, [Path("cell-before-exit")])


def test_run_rich_outputs_are_rendered_and_old_widgets_removed():
    def add_widgets(notebook):
        state = {"application/vnd.jupyter.widget-state+json": WIDGET_STATE}
        notebook["metadata"]["widgets"] = state

    exit_code = run_user_notebook(
        "from IPython.display import SVG, Markdown, display",
        "Markdown('**Bold words**')",
        f"SVG({SVG!r})",
        r"print('\x1b[31mPrinted in red\x1b[0m')",
        r"display({'text/plain': '\x1b[32mDisplayed in green\x1b[0m'}, raw=True)",
        edit=add_widgets,
    )

    report = (get_only_run() / "report.html").read_text()
    [audit_notebook] = (path.read_text() for path in get_only_run().glob("*.ipynb"))
    checks = {
        "Markdown": "<strong>Bold words</strong>" in report,
        "SVG": re.search(r'<circle r="4321"|<img[^>]*data:image/svg\+xml', report),
        "no reprs": "IPython.core.display" not in report,
        "colored text": "Printed in red" in report and "Displayed in green" in report,
        "no ANSI codes": not re.search(r"\x1b|\[3[12]m|\[0m", report),
        "no old widgets": "Text from an earlier run" not in audit_notebook,
    }
    assert (exit_code, [name for name, has_passed in checks.items() if not has_passed]) == (0, [])
