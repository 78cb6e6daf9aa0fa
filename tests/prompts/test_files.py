import json

import pytest

from upswing.base.errors import DataError
from upswing.prompts import TABMWP_TEMPLATE, Example, read_examples


def test_columns_are_found_or_named(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("Text,Label,Topic,Allowed\nhello,greeting,talk,0 2\nbye,parting,talk,\n")
    assert read_examples(path) == [Example("hello", "greeting"), Example("bye", "parting")]
    chosen = read_examples(path, output_column="topic", candidates_column="allowed")
    assert chosen == [Example("hello", "talk", candidates=(0, 2)), Example("bye", "talk")]
    with pytest.raises(DataError, match=r"line 2: 'topic' must list positions"):
        read_examples(path, candidates_column="topic")


def test_a_tabmwp_problem_gets_its_table_prompt(tmp_path):
    problem = {
        "question": "Which sold more?",
        "choices": ["pens", "inks"],
        "answer": "inks",
        "unit": "boxes",
        "table_title": "Sales",
        "table": "pens | 2\ninks | 5",
        "table_for_pd": {"item": ["pens", "inks"]},
        "solution": "Compare them.\n\n5 is more than 2.",
    }
    bare = problem | dict.fromkeys(["choices", "unit", "table_title"])
    (tmp_path / "problems.json").write_text(json.dumps({"7": problem, "9": bare}, indent=2))
    first, second = read_examples(tmp_path / "problems.json")
    assert first.choices == ("pens", "inks")
    assert TABMWP_TEMPLATE.render(second, [first]) == (
        "Table: [TITLE]: Sales\npens | 2\ninks | 5\nQuestion: Which sold more? (Unit: boxes)\n"
        "Options: (A) pens (B) inks\nAnswer: Compare them.\n5 is more than 2. The answer is inks.\n\n"
        "Table: pens | 2\ninks | 5\nQuestion: Which sold more?\nAnswer:"
    )
