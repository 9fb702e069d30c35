import pytest
from hypothesis import given
from hypothesis import strategies as st

from opslib.rules.text import build_sort_key, strip_markup, truncate_utf16


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<p>One</p><P class='x'>two<br/>three", "One two three"),
        ("un<b>broken</b> <pre>word</pre>s", "unbroken words"),
        ("<scr<i>ipt>alert(1)</scr</i>ipt>", "iptalert(1)ipt"),
        ("A&nbsp;&amp;\n&#66; &#x43;&eacute;", "A & B Cé"),
        ("&lt;img&gt; &amp;lt;", "img &lt;"),
        ("&copyright; R&D", "&copyright; R&D"),
        (None, ""),
    ],
)
def test_strip_markup_html_returns_text(markup, text):
    assert strip_markup(markup) == text


@given(st.lists(st.sampled_from(["<", ">", "&lt;", "&#62;", "p", "/", " ", "\n", "&"])))
def test_strip_markup_any_input_returns_one_line_without_brackets(pieces):
    assert not set(strip_markup("".join(pieces))) & set("<>\n")


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("Item 2", "item 000000000002"),
        ("  _(Étude)\t ﬁnale\ufeff", "etude) finale"),
        ("v1.10", "v000000000001.000000000010"),
        ("1234567890123", "1234567890123"),
        ("m² 日本", "m000000000002 日本"),
        ("--", ""),
        ("a\x1cb\x85c\xa0d", "a\x1cb\x85c d"),
        ("half \ud83c", "half \ud83c"),
    ],
)
def test_build_sort_key_name_is_normalized(name, key):
    assert build_sort_key(name) == key


@given(st.lists(st.integers(0, 10**11)))
def test_build_sort_key_numbers_sort_numerically(numbers):
    assert sorted(numbers, key=lambda n: build_sort_key(f"Appendix {n} (final)")) == sorted(numbers)


def test_truncate_utf16_inside_surrogate_pair_keeps_high_surrogate():
    assert truncate_utf16("a\U0001f600b", 2) == "a\ud83d"


def test_strip_markup_unclosed_tags_are_removed_in_one_pass():
    assert strip_markup("<p " * 200_000) == " ".join("p" * 200_000)
