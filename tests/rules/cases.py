"""Loads the literal cases in tests/fixtures."""

import json
from pathlib import Path

import pytest


def load_cases(file_name):
    path = Path(__file__).parents[1] / "fixtures" / file_name
    return json.loads(path.read_text(encoding="utf-8"))["cases"]


def parametrize_current_cases(*rules):
    """Parametrize `case` over the newest DEMI's cases for these rules."""
    cases = [
        pytest.param(case, id=f"{index}-{case['rule']}")
        for index, case in enumerate(load_cases("demi-current-cases.json"))
        if case["rule"] in rules
    ]
    assert {case.values[0]["rule"] for case in cases} == set(rules)
    return pytest.mark.parametrize("case", cases)


def parametrize_runbook_cases(*rules):
    """Parametrize `case` over the cases of the runbook's DEMI for these rules."""
    cases = [case for case in load_cases("acl-cases.json") if case["fn"] in rules]
    assert {case["fn"] for case in cases} == set(rules)
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case['id']}-{case['fn']}")
