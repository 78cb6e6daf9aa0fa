import pytest

from upswing.base.errors import ConfigError
from upswing.prompts import Example, Template


def test_braces_stay_text_everywhere():
    template = Template('Q: {input}\nA: {"label": "{output}"}', instruction="Use {input} as {0}.")
    prompt = template.prompt(Example(r"{output} \1 {", "secret"), [Example("{output} {x}", "{input}")])
    opening = 'Use {input} as {0}.\n\nQ: {output} {x}\nA: {"label": "{input}"}\n\nQ: '
    assert prompt.text == opening + '{output} \\1 {\nA: {"label": "'
    assert prompt.text[: prompt.shared] == opening


def test_a_question_stops_before_its_solution_and_ends_in_no_space():
    template = Template("{input}\nAnswer: {solution} So {output}.")
    example = Example("1+1", "2", solution="Add.")
    assert template.render(example, [example]) == "1+1\nAnswer: Add. So 2.\n\n1+1\nAnswer:"
    assert template.gap == " "


@pytest.mark.parametrize("reply", ["yes", "yes>", " Output: <yes>\n"])
def test_the_template_s_own_words_are_not_part_of_an_answer(reply):
    assert Template("{input}\nOutput: <{output}>").answer_in(reply) == "yes"


@pytest.mark.parametrize("example", ["{input}", "{question} {output}", "{output} {input}"])
def test_a_template_without_input_then_output_is_refused(example):
    with pytest.raises(ConfigError, match=r"needs \{input\} and then \{output\}"):
        Template(example)


PAIR = Example("", "yes", fields={"premise": "It {rains}.", "claim": "It is wet."})


def test_only_declared_fields_are_filled_in():
    layout = "{premise} So: {claim} {other}\nTrue: {output}"
    template = Template(layout, fields=("premise", "claim"))
    assert template.render({"premise": "{claim}", "claim": "B", "id": 3}, [PAIR]) == (
        "It {rains}. So: It is wet. {other}\nTrue: yes\n\n{claim} So: B {other}\nTrue:"
    )
    assert Template("{input} {claim} {output}").shot(PAIR) == " {claim} yes"
    with pytest.raises(ConfigError, match="no 'claim'"):
        template.render({"premise": "A"}, [])
    with pytest.raises(ConfigError, match="no 'input'"):
        Template("{claim} {input} {output}", fields=("claim",)).render({"claim": "B", "query": "Why?"}, [])


def test_a_system_prompt_is_a_message_of_its_own():
    template = Template("Q: {input}\nA: {output}", system="Be brief.", instruction="Add.")
    assert template.messages("2+2", [Example("1+1", "2")]) == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Add.\n\nQ: 1+1\nA: 2\n\nQ: 2+2\nA:"},
    ]


def test_in_a_chat_the_model_s_turn_holds_its_whole_answer():
    template = Template('Q: {input}\nA: {"sum": {output}}', instruction="Add.", chat=True)
    assert [tuple(message.values()) for message in template.messages("2+2", [Example("1+1", "2")])] == [
        ("user", "Add.\n\nQ: 1+1\nA:"),
        ("assistant", '{"sum": 2}'),
        ("user", "Q: 2+2\nA:"),
    ]


@pytest.mark.parametrize(
    "reply",
    [
        '{"type": "location"}',
        'location"}',
        "location",
        'A: {"type":"location"}',
        '{\n  "sure": true,\n  "type": "location"\n}',
        'Here it is:\n```json\n{"type": "location"}\n```\nAnything else?',
        'location"}\nQ: And then?',
    ],
)
def test_an_answer_is_read_out_of_the_json_that_the_template_lays_out(reply):
    assert Template('Q: {input}\nA: {"type": "{output}"}').answer_in(reply) == "location"


@pytest.mark.parametrize(
    ("layout", "reply", "answer"),
    [
        ("{input}\n<label>{output}</label>", "Sure. <label> yes </label>", "yes"),
        ("{input}\nA: [{output}]", "[yes].", "yes"),
        ('{input}\n{"a": {"n": {output}}}', '{"a": {"n": 12}}', "12"),
        ('{input}\n{"why": "{solution}", "is": "{output}"}', '{"why": "a \\"b\\"", "is": "c"}', "c"),
        ("{input}\nA: {output}", '{"type": "x"}', '{"type": "x"}'),
    ],
)
def test_other_wrappings_come_off_too(layout, reply, answer):
    assert Template(layout).answer_in(reply) == answer
