"""A real kernel that is driven as JupyterLab drives it."""

from contextlib import contextmanager

from jupyter_client.manager import start_new_kernel
from nbformat.v4 import new_code_cell, output_from_msg

_OUTPUT_TYPES = ("stream", "display_data", "execute_result", "error")


@contextmanager
def start_kernel(**options):
    """Yield a kernel's client. The kernel is shut down and reaped on exit."""
    manager, client = start_new_kernel(**options)
    try:
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def execute_cell(client, source):
    """Run `source` interactively, and return the cell as JupyterLab would save it."""
    messages = []
    reply = client.execute_interactive(source, allow_stdin=True, output_hook=messages.append)
    outputs = [output_from_msg(m) for m in messages if m["msg_type"] in _OUTPUT_TYPES]
    count = reply["content"]["execution_count"]
    return new_code_cell(source, outputs=outputs, execution_count=count)


def get_error(cell):
    """Return the cell's error as `Name: message`, or an empty string."""
    return "".join(f"{o.ename}: {o.evalue}" for o in cell.outputs if o.output_type == "error")
