"""Short scripts with one fault each, marked on its line, and healthy ones that look like them."""

import re
from pathlib import Path

import pytest
import torch

from tests.doctor.test_loops import EDITS
from upswing.doctor.report import CAUSAL_ORDER
from upswing.doctor.script import run_script

CORPUS = Path(__file__).parent / "corpus"
FAULTY, HEALTHY = (sorted((CORPUS / kind).glob("*.py")) for kind in ("faulty", "healthy"))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def marked_fault(path):
    source = path.read_text()
    mark = re.search(r"# fault: (\S+)", source)
    return mark[1], source.count("\n", 0, mark.start()) + 1


def troubles(report):
    return [note for note in report.notes if "unexplained" in note or "inspected" in note]


@pytest.mark.slow
@pytest.mark.parametrize("path", FAULTY, ids=lambda path: path.stem)
def test_the_fault_is_named_once_on_its_line(path):
    torch.manual_seed(0)
    report = run_script(path).report
    assert [(finding.code, finding.line) for finding in report.findings] == [marked_fault(path)], report
    assert report.findings[0].file == str(path)
    assert not troubles(report)


@pytest.mark.slow
@pytest.mark.parametrize("path", HEALTHY, ids=lambda path: path.stem)
def test_a_healthy_script_has_no_finding(path):
    torch.manual_seed(0)
    outcome = run_script(path)
    assert (outcome.ending, outcome.report.findings, troubles(outcome.report)) == ("finished", [], [])


def test_each_code_has_several_scripts():
    codes = [marked_fault(path)[0] for path in FAULTY]
    codes += [code for edits in EDITS.values() for edit in edits for code in edit[0].split()]
    assert min(map(codes.count, CAUSAL_ORDER)) >= 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "blames_the_rate"), [("carried_state", False), ("divergence_with_state", True)])
def test_a_runaway_state_is_told_from_divergence(name, blames_the_rate):
    torch.manual_seed(0)
    (finding,) = run_script(CORPUS / "faulty" / f"non_finite_{name}.py").report.findings
    assert ("learning rate" in finding.message, "fed back" in finding.message) == (blames_the_rate, not blames_the_rate)
