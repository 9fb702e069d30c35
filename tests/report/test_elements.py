from html.parser import HTMLParser

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from opslib.report.elements import MAX_ROWS, BarChart, Table, View


class ParsedHtml(HTMLParser):
    def __init__(self, view):
        super().__init__()
        self.tags, self.cells, self._in_cell = [], [], False
        self.feed(view._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        if tag == "td":
            self.cells.append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell = False

    def handle_data(self, data):
        if self._in_cell:
            self.cells[-1] += data


def build_table_view(*values):
    return View(Table("Rows", pd.DataFrame({"value": list(values)}, dtype=object)))


@given(st.lists(st.sampled_from([*"<>&\"'/= a", "script", "</td>", "<!--", "{{ 1 }}"])))
def test_table_with_markup_renders_one_text_cell(pieces):
    name = "".join(pieces)
    parsed = ParsedHtml(build_table_view(name))

    assert parsed.cells == [name]
    assert parsed.tags == ParsedHtml(build_table_view("plain")).tags


def test_table_formats_numbers_and_missing_values():
    cells = ParsedHtml(
        build_table_view(61000, 2.0, 0.25, None, float("nan"), True, "00123", ["a"])
    ).cells
    assert cells == ["61,000", "2", "0.25", "", "", "True", "00123", "['a']"]


def test_table_over_row_limit_shows_total_and_keeps_frame():
    view = build_table_view(*range(50_000))

    assert len(ParsedHtml(view).cells) == MAX_ROWS
    assert "50,000" in view._repr_html_()
    assert "(first 10 of 50,000)" in repr(view)
    assert len(view.tables["Rows"]) == 50_000


def test_table_shows_index_only_with_labels():
    counts = pd.DataFrame({"rows": [3]}, index=["documents"])

    assert ParsedHtml(View(Table("By kind", counts))).cells == ["documents", "3"]
    assert ParsedHtml(View(Table("Plain", counts.set_axis([7])))).cells == ["3"]


def test_table_joins_id_to_name():
    row = {"id": "a" * 24, "name": "Site plan (part 2)", "parent": "Copper Mine (Track project 12)"}

    cells = ParsedHtml(View(Table("Rows", pd.DataFrame([row])))).cells

    assert cells == [f"Site plan (part 2) {'a' * 24}", "Copper Mine (Track project 12)"]


def test_table_omits_blank_column_and_labels_finding():
    frame = pd.DataFrame({"finding": ["eagleOnly"], "parent": [""], "count": [0]})
    assert ParsedHtml(View(Table("Rows", frame))).cells == ["Missing eagleOnly", "0"]


def test_empty_table_and_chart_render_none():
    view = View(Table("Leaks", pd.DataFrame()), BarChart("Drift", pd.DataFrame({"eagleOnly": [0]})))
    assert view._repr_html_().count("None.") == 2


def test_view_redacts_secrets_and_control_characters(monkeypatch):
    monkeypatch.setenv("COSMOS_KEY", "k3y+with/slash==")
    view = build_table_view(
        "k3y+with/slash==", "https://me:hunter2@host/", "\x1b[2Jcleared", "half \ud83d"
    )

    for text in (repr(view), view._repr_html_()):
        assert not any(part in text for part in ("k3y", "hunter2", "\x1b", "\ud83d"))
        assert "cleared" in text
