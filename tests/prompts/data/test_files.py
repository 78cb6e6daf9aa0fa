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


def test_fields_several_answers_and_metadata(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text('Id,Context,Question,Also\n7,Rome is old.,Which city?,Rome|Roma\n8,,Who?,"[""Ann"", ""Anne""]"\n')
    first, second = read_examples(path, fields=["context"], answers_column="also")
    assert first == Example("Which city?", "Rome", fields={"context": "Rome is old."}, answers=["Roma"])
    assert (first.metadata, second.fields, second.right_answers) == ({"Id": "7"}, {"context": ""}, ("Ann", "Anne"))
    with pytest.raises(DataError, match="no column named 'title'"):
        read_examples(path, fields=["title"], answers_column="also")


def test_outputs_may_be_lists_or_objects_and_keep_their_numbers(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"input": "a", "output": {"n": 2, "who": ["Zoë"]}, "weight": 0.5}\n{"input": "b", "output": 1.50}')
    first, second = read_examples(path)
    assert first == Example("a", {"n": 2, "who": ["Zoë"]})
    assert (first.value, first.metadata, second.output) == ({"n": 2, "who": ["Zoë"]}, {"weight": 0.5}, "1.50")
