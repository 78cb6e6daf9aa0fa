import csv
import io
import json

import pytest
from hypothesis import assume, given, settings
from hypothesis.strategies import lists, sampled_from, text, tuples

from upswing.base.errors import DataError
from upswing.base.reading import read_text
from upswing.base.tables import MAX_BYTES, parse_table

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")

ROWS = [("caf\u00e9, {x}; or tea?", "8.20"), ("two\nlines", "007")]
CSV = 'input,output\n"caf\u00e9, {x}; or tea?",8.20\n"two\nlines",007\n'
SEMICOLONS = 'input;output\n"caf\u00e9, {x}; or tea?";8.20\n"two\nlines";007\n'
OBJECTS = [
    '{"input": "caf\u00e9, {x}; or tea?", "output": 8.20}',
    '{"Input ": "two\\nlines", "OUTPUT": "007"}',
]


def read(folder, content, name="rows.txt", encoding="utf-8"):
    (folder / name).write_bytes(content.encode(encoding))
    records = parse_table(read_text(folder / name, max_bytes=MAX_BYTES), name, [["input", "question"], ["output"]])
    return [(record.text("input", "question"), record.text("output")) for record in records]


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace(";8", "\t8").replace(";0", "\t0").replace("t;o", "t\to"),
        CSV.replace("input,output", ' Question , "OUTPUT" '),
        "Questions, by input\nExported today,,\n\n" + CSV,
        CSV.replace("8.20\n", "8.20\n\n , \ninput,output\n") + ",\n",
        CSV.replace("output", "output,,").replace("8.20", " 8.20 ,,"),
        CSV.replace("\n", "\r\n"),
        CSV.replace(" ", "\xa0"),
        f"```csv\n{CSV}```\n",
        "\n".join(OBJECTS).replace("\u00e9", "e\\u0301"),
        "\n\n".join(OBJECTS),
        "[\n" + ",\n".join(OBJECTS) + "\n]",
        '{"version": 2, "data": [' + ",".join(OBJECTS) + "]}",
        f'{{"a": {OBJECTS[0]}, "b": {OBJECTS[1]}}}',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content, encoding):
    assert read(tmp_path, content, encoding=encoding) == ROWS


def test_quotes_in_unquoted_tab_separated_text_are_characters(tmp_path):
    assert read(tmp_path, 'input\toutput\n"Hi" she said\t5"\n') == [('"Hi" she said', '5"')]


@pytest.mark.parametrize("first", [('"Weird Al', "singer"), ("singer", '"Weird Al')])
def test_two_stray_quotes_do_not_join_the_rows_between_them(tmp_path, first):
    rows = [first, ("b", "c"), ("height", '6 ft 2"'), ("d", "e")]
    with pytest.raises(DataError, match="line 2, opens a double quote that closes on line 4"):
        read(tmp_path, "\n".join(map("\t".join, [("input", "output"), *rows])))


@pytest.mark.filterwarnings("error")
def test_a_quoted_cell_keeps_its_commas_lines_and_spaces(tmp_path):
    assert read(tmp_path, 'input,output\n"a,""b"" \nc",d\n') == [('a,"b" \nc', "d")]


@pytest.mark.parametrize("edge", ["|", ""])
def test_a_markdown_table_gives_its_rows_alone(tmp_path, edge):
    table = ["input | output", ":--- | ---:", '"a \\| b | 1', "- | -", 'c" | 2']
    content = "# Examples\n\n" + "".join(f"{edge} {line} {edge}\n" for line in table) + "\nThat is all.\n"
    assert read(tmp_path, content) == [('"a | b', "1"), ("-", "-"), ('c"', "2")]


def test_a_cell_may_be_long(tmp_path):
    limit = csv.field_size_limit()
    assert read(tmp_path, f"input,output\n{'a' * 200_000},b") == [("a" * 200_000, "b")]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\ninput,label\na,b", r"line 2, has no column named 'output'. It has: 'input', 'label'"),
        ('input,output\n"a\nb",c\nd,e,f', "line 4, has 3 cells, and the header has 2"),
        ("input,output\na,b\nTotal", "line 3: 'output' is empty"),
        ('input,output\na,b\n"c,d\ne,f', "line 3, opens a double quote"),
        ("input,output,Output\na,b,c", "line 1, has two columns named 'output'"),
        ("input,output\n\n", "has no rows of data"),
        (
            '{"input": "a", "output": "b"}\n{"input": "a", "output": }',
            "line 2, is not valid JSON at column 26",
        ),
        (
            '[{"input": "{", "output": "b", "x": {}},\n\n {"input": "a"}]',
            "line 3, has no 'output'. It has: input",
        ),
        ('[{"input": "a", "output": "b"},\n', "line 2, is not valid JSON: its brackets do not pair up"),
        ('{"rows": [{"input": "a", "output": "b"}, {"input": "a"}]}', "item 2, has no 'output'"),
        ('{"input": "a", "output": null}', "line 1: 'output' is empty"),
        ('{"input": "a", "output": ["b"]}', "'output' holds a list"),
        ('{"input": "a", "output": "b", "output": "c"}', "two columns named 'output'"),
        ('{"input": "a", "output": "\\ud83d"}', "half of an escaped character"),
        (
            '{"input": "a", "output": "b"}\n["a", "b"]',
            "line 2, starts a value with 'a' where an object belongs",
        ),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, content, message):
    with pytest.raises(DataError, match=rf"rows\.txt.*{message}"):
        read(tmp_path, content)


CELLS = text('ab\u00e9 ,;|\t"\n{}\\', min_size=1, max_size=8).map(str.strip).filter(bool)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None)
@given(lists(tuples(CELLS, CELLS), min_size=1, max_size=4), sampled_from([",", ";", "\t", "|", "json"]))
def test_whatever_the_standard_writers_write_comes_back(tmp_path_factory, rows, form):
    # Only a tab inside a cell can make the lines of one row look like rows of their own.
    assume(form != "\t" or not any("\t" in a + b and "\n" in a + b for a, b in rows))
    content = io.StringIO()
    if form == "json":
        json.dump([{"input": a, "output": b} for a, b in rows], content, indent=1)
    else:
        csv.writer(content, delimiter=form).writerows([("input", "output"), *rows])
    assert read(tmp_path_factory.getbasetemp(), content.getvalue()) == rows
