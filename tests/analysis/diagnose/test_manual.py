"""docs/diagnose.md has the rules, the thresholds and the fixed numbers that the code has."""

import ast
import re
from pathlib import Path

import pytest

from distprobe.analysis import diagnose
from distprobe.analysis.diagnose.rules import RULES

CODE = Path(diagnose.__file__).parent
PAGE = (Path(__file__).parents[3] / "docs" / "diagnose.md").read_text(encoding="utf-8")
NUMBER = re.compile(r"(?<![\w.])(\d+(?:,\d{3})*(?:\.\d+)?(?:e-?\d+)?)(%?)(?!\w)")
# These occur in every formula, so to find them on the page would show nothing.
EVERYWHERE = {0, 1, 2}
# Numbers that decide no finding: the length of a list in a message, or of what a follow-up query
# shows; a guard against overflow or a division by 0; the largest float32.
INCIDENTAL = {
    "numerics/non_finite": {5},
    "numerics/precision": {3.38e38},
    "numerics/trends": {1e-299, 1e-300, 700},
    "numerics/wrong_result": {4},
    "ranks/missing": {6},
    "ranks/outliers": {1e-300},
    "ranks/reduction": {65, 1e-300, 1e-9, 1e-6},
    "resources/memory": {86400},
    "restarts/resume": {1e-9},
}
# A rule's module, and the one that it has to itself.
HELPERS = {"ranks/missing": "ranks/progress", "restarts/resume": "restarts/resume_points"}
HELPERS |= {"setup/objective": "setup/idle_terms"}
MODULES = {
    rule.name: rule.find.__module__.removeprefix(f"{diagnose.__name__}.").replace(".", "/")
    for rule in RULES
}


def numbers_in(text):
    found = NUMBER.findall(text)
    return {float(digits.replace(",", "")) / (100 if percent else 1) for digits, percent in found}


def fixed_numbers(module):
    """The numbers in a module's Python and its queries, apart from the thresholds' defaults."""
    found = set()
    for name in filter(None, (module, HELPERS.get(module))):
        source = (CODE / f"{name}.py").read_text(encoding="utf-8")
        nodes = ast.walk(ast.parse(re.sub(r"limits=\{.*?\}", "limits={}", source)))
        values = [node.value for node in nodes if isinstance(node, ast.Constant)]
        found |= {value for value in values if type(value) in (int, float)}
        for query in CODE.glob("*/*.sql"):
            if f'{query.parent.name}/{query.stem}"' in source:
                found |= numbers_in(re.sub("--.*", "", query.read_text(encoding="utf-8")))
    return found - EVERYWHERE - INCIDENTAL.get(module, set())


def test_the_table_of_rules_has_every_rule():
    table = PAGE.partition("\n## Rules\n")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) == sorted(MODULES)


def test_the_table_of_thresholds_has_every_threshold_with_its_default():
    listed = re.findall(r"^\| `(\w+\.\w+)` \| (\S+) \|", PAGE, re.MULTILINE)
    assert {key: float(value) for key, value in listed} == diagnose.THRESHOLDS


@pytest.mark.parametrize("module", sorted(set(MODULES.values())))
def test_the_page_has_each_number_that_is_fixed_in_a_rule_and_no_other(module):
    part = PAGE.partition("\n## Fixed numbers\n")[2].partition("\n## ")[0]
    sections = re.findall(r"^### `(\w+)`\n(.*?)(?=^###|\Z)", part, re.MULTILINE | re.DOTALL)
    text = " ".join(body for rule, body in sections if MODULES[rule] == module)
    assert numbers_in(text) - EVERYWHERE == fixed_numbers(module)


def test_the_page_says_how_soon_a_warning_must_follow_to_be_folded():
    assert f"within {diagnose._SOON} steps" in PAGE
