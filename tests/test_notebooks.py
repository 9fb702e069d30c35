import ast
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_packaged_notebook_has_short_cells_and_no_outputs(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    steps = [cell for cell in cells if "parameters" not in cell.metadata.get("tags", [])]
    nodes = [node for cell in steps for node in ast.walk(ast.parse(cell.source))]

    assert len(steps) == len(cells) - 1
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    assert max(len(cell.source.splitlines()) for cell in steps) <= 5
    assert not any(isinstance(node, ast.If | ast.IfExp | ast.For | ast.While) for node in nodes)
