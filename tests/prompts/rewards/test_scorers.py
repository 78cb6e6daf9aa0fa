import pytest

from upswing.base.errors import DataError
from upswing.prompts import Example, Labels, exact, json_match, json_overlap, numeric, tabmwp_match


@pytest.mark.parametrize(
    ("answer", "output", "score"),
    [
        (' "New  york". ', "New York", 1),
        ("Paris\nInput: more", "Paris", 1),
        ("a\nb", "a\nc", 0),
        ("Not Paris", "Paris", 0),
        ("cafe\u0301", "caf\u00e9", 1),
        (".5", "5", 0),
        ("", ".", 0),
    ],
)
def test_exact(answer, output, score):
    assert exact(answer, Example("", output)) == score


@pytest.mark.parametrize(
    ("answer", "output", "score"),
    [
        ("It costs $1,374.", "1374", 1),
        ("8.2", "8.20", 1),
        ("3 + 4 = 7", "7", 1),
        ("The answer is 7 apples, not 8.", "7", 1),
        ("The answer is 3 + 4 = 7.", "7", 1),
        ("#### 12", "12", 1),
        ("10-3", "-3", 0),
        ("It falls to \u2212$3", "-3", 1),
        ("0.75", "3/4", 1),
        (r"-6\frac{1}{2}", "-6.5", 1),
        (r"so -\frac{1}{2}", "-.5", 1),
        ("1e3", "1,000", 1),
        ("1, 2, 3", "3", 1),
        ("5/0", "5", 0),
        ("17", "7", 0),
        ("none", "0", 0),
    ],
)
def test_numeric(answer, output, score):
    assert numeric(answer, Example("", output)) == score


@pytest.mark.parametrize("output", ["8,20", "seven", "1.234,5", "0,125"])
def test_an_output_that_is_not_plainly_a_number_is_refused(output):
    with pytest.raises(DataError, match="is not a number"):
        numeric("8", Example("", output))


@pytest.mark.parametrize(
    ("answer", "output", "score"),
    [
        ("I think it is Card Fee.", "card fee", 1),
        ("I think it is card fee.", "card", 0),
        ("card or c++", "card", 0),
        ("use c++ here", "c++", 1),
        ("discard", "card", 0),
    ],
)
def test_labels(answer, output, score):
    assert Labels(["card", "card fee", "c++"])(answer, Example("", output)) == score


@pytest.mark.parametrize(
    ("answer", "output", "choices", "score"),
    [
        ("1 of 12 in all. The answer is 0.083.", "1/12", (), 1),
        ("The answer is $6830", "6,830", (), 1),
        ("The answer is 8.21.", "8.20", (), 0),
        ("It is not linear. The answer is nonlinear.", "nonlinear", ("linear", "nonlinear"), 1),
        ("The answer is nonlinear.", "linear", ("linear", "nonlinear"), 0),
        ("The answer is (B).", "no", ("yes", "no"), 1),
        ("A", "no", ("yes", "no"), 0),
        ("The answer is 2:10 PM", "2:10 P.M.", ("2:50 P.M.", "2:10 P.M."), 1),
        ("The answer is 2:15 P.M.", "2:10 P.M.", ("9:50 A.M.", "2:10 P.M."), 0),
        ("I cannot say", "yes", ("yes", "no"), 0),
    ],
)
def test_tabmwp(answer, output, choices, score):
    assert tabmwp_match(answer, Example("", output, choices=choices)) == score


@pytest.mark.parametrize(
    ("answer", "match", "overlap"),
    [
        ('{"who": ["Ann", "Bo"], "n": 1}', 1, 1),
        ('Sure:\n```json\n{"n": 1.0, "who": ["ann", "BO"]}\n```', 1, 1),
        ('{"who": ["Bo", "Ann"], "n": 1}', 0, 1),
        ('{"who": ["Ann", "Bo"], "n": true}', 0, 2 / 3),
        ('{"who": ["Ann"]}', 0, 1 / 2),
        ('{"who": ["Ann", "Bo"], "n": ', 0, 0),
        ("Ann and Bo", 0, 0),
    ],
)
def test_json_is_scored_by_its_values(answer, match, overlap):
    question = Example("q", {"who": ["Ann", "Bo"], "n": 1})
    assert (json_match(answer, question), json_overlap(answer, question)) == (match, pytest.approx(overlap))


@pytest.mark.parametrize(
    ("scorer", "outputs"),
    [(exact, "abc"), (numeric, "123"), (Labels(["x", "y", "z"]), "xyz"), (json_match, ["[1]", "[2]", "[3]"])],
)
def test_any_right_answer_counts(scorer, outputs):
    question = Example("q", outputs[0], answers=[outputs[1]])
    assert [scorer(answer, question) for answer in outputs] == [1, 1, 0]
