"""A reply that goes on to invent a question, and replies that only look like one."""

import pytest

from tests.prompts.server import completion
from upswing.prompts import (
    TABMWP_TEMPLATE,
    Endpoint,
    Example,
    Labels,
    ModelReward,
    Template,
    exact,
    json_match,
    json_overlap,
    numeric,
    tabmwp_match,
)

TEMPLATES = [
    Template(),
    Template("Q: {input}\nA: {output}", instruction="Do 1 at a time."),
    Template("{input} -> {output}", separator="\n"),
    Template("{input}\nAnswer: {output}"),
    Template("{input}\n{output}", chat=True),
    Template("Text: {input} | Label: {output}", separator="\n###\n"),
    Template('{input}\n{"answer": "{output}"}'),
]
SCORERS = [
    (numeric, "12", "30"),
    (tabmwp_match, "12", "30"),
    (exact, "New York", "Rome"),
    (Labels(["ant", "bee"]), "ant", "bee"),
    (json_match, "[1]", "[2]"),
    (json_overlap, "[1]", "[2]"),
    (lambda answer, question: float(answer == question.output), "New York", "Rome"),
]


def score(reply, question, **options):
    return ModelReward(lambda prompt: reply, **options)(question, [])


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_a_model_that_writes_the_next_example_is_scored_by_its_first_answer(template):
    for scorer, right, wrong in SCORERS:
        question = Example("times 3 4", right)
        for first, second in ((right, wrong), (wrong, right)):
            said = template.shot(Example(question.input, first))[len(Template(template.example).render(question, [])) :]
            reply = said + template.separator + template.shot(Example("times 5 6", second))
            assert score(reply, question, template=template, scorer=scorer) == (first == right), reply


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("Q: {input}\nA: {output}", "I take 3 and 4.\n\nThat makes 12.\nQ: times 5 6\nA: 30"),
        ("Q: {input}\nA: {output}", "12 Q: times 5 6 A: 30"),
        ("Q: {input}\nA: {output}", "12\n\nQ: times 3 45\nA: 135"),
        ("Q: {input}\nA: {output}", "The answer is 12.\n\nQuestion: What is 5 times 6?\nAnswer: 30"),
        ("{input}\nAnswer: {output}", "It is 12.\n\ntimes 5 6\nAnswer: 30"),
        ("{input}\nAnswer: {output}", "12\ntimes 5 6\nAnswer: 30"),
        (TABMWP_TEMPLATE.example, "Take 3.\nAdd it 4 times. The answer is 12.\n\n5 * 6\nAnswer: The answer is 30."),
        ("Q: {input}\nA: {output}", "12\n\nQ: times 3 4\nA: 30"),
        ("{input}\n{output}", "The answer is 12.\n\n**Question:** 5 times 6\n30"),
        ("{input}\n{output}", "It is 12.\n\nWhat is 5 times 6?\n30"),
        ("{input}\nAnswer: {output}", "Three taken four times over comes to 12.\n\nAnd 5 times 6?\nAnswer: 30"),
        # These must not be cut.
        ("- {input} => {output}", "There are 2 steps.\n- take 3\n- add it until 12"),
        ("{input}\n{output}", "We have the numbers 3 and 4 to work with.\n\nWhat is their product?\n12"),
        ("Q: {input}\nA: {output}", "Q: times 3 4\nA: 12"),
        ("Q: {input}\nA: {output}", "Here is number 1.\n\nQ: times 3 4\nA: 12"),
        ("Q: {input}\nA: {output}", "Sure!\n\nQ: What is 3 times 4?\nA: 12"),
        ("Q: {input}\nA: {output}", "Take 3.\n\nAdd it 4 times.\n\nA: 12"),
        ("{input}\nAnswer: {output}", "We have to multiply the numbers 3 and 4.\n\n3 * 4 = 12\nAnswer: 12"),
        ("{input}\n{output}", "The answer is 7.\n\nNo, the answer is 12."),
    ],
)
def test_reasoning_and_the_real_question_are_told_from_an_invented_one(template, reply):
    assert score(reply, Example("times 3 4", "12"), template=Template(template), scorer=numeric) == 1


def test_a_right_answer_may_have_paragraphs_and_read_as_a_dialogue():
    output = "Hello.\n\nQ: Why?\nA: Because."
    assert score(output, Example("write", output), template=TEMPLATES[1]) == 1


def test_without_the_question_the_template_s_lead_still_tells():
    assert TEMPLATES[1].answer_in("12\n\nQ: times 5 6\nA: 30") == "12"


@pytest.mark.parametrize(("first", "reward"), [("12", 1), ("13", 0)])
def test_an_endpoint_that_is_cut_off_in_its_own_question_is_scored_right_or_wrong(server, first, reward):
    server.reply = completion(f"{first}\n\nInput: times 12", "length")
    assert ModelReward(Endpoint("m"), scorer=numeric)(Example("times 3 4", "12"), []) == reward
