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
