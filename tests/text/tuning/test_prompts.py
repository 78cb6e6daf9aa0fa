import pytest

from upswing.base.errors import DataError
from upswing.lm.codec import Codec
from upswing.text.tuning.prompts import PromptEncoder
from upswing.text.tuning.rows import RowReader

read_prompts = RowReader().read
FILES = {
    "a.csv": 'id,Prompt,answer\n1,"a, b",4\n2,c,5\n',
    "b.csv": "Sums\n\nid;prompt;answer\n1;a, b;4\n;;\n2;c;5\n",
    "c.tsv": "id\tprompt\tanswer\n1\ta, b\t4\n2\tc\t5\n",
    "d.md": "| id | prompt | answer |\n|---|---|---|\n| 1 | a, b | 4 |\n| 2 | c | 5 |\n",
    "e.jsonl": '{"prompt": "a, b", "answer": "4"}\n{"prompt": "c", "answer": "5"}\n',
    "no-break.csv": 'prompt,answer\n"a,\xa0b",4\nc,5\n',
    "f.json": '[{"question": "a, b", "answer": "4"}, {"question": "c", "answer": "5"}]',
}


@pytest.mark.parametrize("name", FILES)
def test_any_table_gives_the_prompts_and_their_columns(tmp_path, name):
    (tmp_path / name).write_text(FILES[name], "utf-8")
    assert [(row.content, row.columns["answer"]) for row in read_prompts(tmp_path / name)] == [
        ("a, b", "4"),
        ("c", "5"),
    ]


def test_messages_go_through_the_chat_template(make_lm, tokenizer, tmp_path):
    (tmp_path / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "b a"}], "n": 3}')
    (row,) = read_prompts(tmp_path / "chat.jsonl")
    assert row.columns == {"n": 3}
    plain, config = read_prompts(["b a", ""]), make_lm().config
    assert PromptEncoder(Codec(tokenizer), config, chat=False).prompts([row, *plain], 4) == [[5, 2, 1, 6], [2, 1], [0]]
    assert PromptEncoder(Codec(tokenizer), config, chat=True).prompts(plain[:1], 4) == [[5, 2, 1, 6]]


def test_a_row_without_its_prompt_is_named(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"answer": 4}\n{"prompt": "a", "answer": 5}')
    with pytest.raises(DataError, match="line 1, has no 'prompt'"):
        read_prompts(tmp_path / "rows.jsonl")


def test_an_unknown_column_is_asked_for(tmp_path):
    (tmp_path / "rows.csv").write_text("first,second\na,b\n")
    with pytest.raises(DataError, match=r"'first', 'second'\. Name the one to use with --column"):
        read_prompts(tmp_path / "rows.csv")
    assert RowReader("second").read(tmp_path / "rows.csv")[0][:2] == ("b", {"first": "a"})


def test_spaces_around_a_value_count_only_where_they_can_be_seen(tmp_path):
    (tmp_path / "rows.csv").write_text('prompt,answer\n"Q: a\nA:\n",5 \nb ,6\n')
    (tmp_path / "rows.jsonl").write_text('{"prompt": "b ", "answer": " 6"}')
    assert [row[:2] for row in read_prompts(tmp_path / "rows.csv")] == [
        ("Q: a\nA:\n", {"answer": "5"}),
        ("b", {"answer": "6"}),
    ]
    assert read_prompts(tmp_path / "rows.jsonl")[0][:2] == ("b ", {"answer": " 6"})
