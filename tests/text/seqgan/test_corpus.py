import unicodedata

import numpy as np
import pytest

from upswing import UpswingWarning
from upswing.base.errors import DataError
from upswing.base.guards import Alerts
from upswing.text.files import MAX_BYTES, read_lines
from upswing.text.seqgan.corpus import read_corpus
from upswing.text.seqgan.options import SeqGAN

LATIN = "un café “noir”\nune crème brûlée\nun thé\n"
SCRIPTS = "кошка спит\nη γάτα κοιμάται\n猫 が 寝る\nقطة تلعب\nबिल्ली सोती है\n"


def read(source, **options):
    return read_corpus(source, SeqGAN(**{"held_out": 0, **options}), seed=0, alerts=Alerts())


def texts(corpus, split="train"):
    sequences = getattr(corpus, split)
    return corpus.vocabulary.decode(sequences.batch(np.arange(len(sequences))))


SAVED = {
    "marked UTF-8": lambda text: text.encode("utf-8-sig"),
    "joined marked files": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
    "UTF-16": lambda text: text.encode("utf-16"),
    "unmarked UTF-16": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "line separators": lambda text: text.replace("\n", "\u2028").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "tabs and padding": lambda text: text.replace(" ", "\t").replace("\n", "  \n ").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0").encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "DOS end mark": lambda text: (text + "\x1a").encode(),
}


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
@pytest.mark.parametrize("tokens", ["word", "char"])
@pytest.mark.parametrize(
    ("text", "saved"),
    [
        *(pytest.param(LATIN + SCRIPTS, saved, id=name) for name, saved in SAVED.items()),
        pytest.param(LATIN, lambda text: text.encode("cp1252"), id="Windows-1252"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, saved, tokens):
    (tmp_path / "text.txt").write_bytes(saved(text))
    corpus, clean = read(tmp_path / "text.txt", tokens=tokens), read(text.splitlines(), tokens=tokens)
    assert corpus.vocabulary.tokens == clean.vocabulary.tokens
    assert corpus.train.ids.tolist() == clean.train.ids.tolist()
    assert sorted(texts(corpus)) == sorted(text.splitlines())


TABLES = {
    "a.csv": 'id,Text\n1,"a cat, asleep"\n2,\n3,a dog\n',
    "b.csv": "Export of May\n\nid;caption\n1;a cat, asleep\n2;a dog\n",
    "c.csv": 'review\n"a cat, asleep"\na dog\n',
    "d.tsv": "sentence\tlabel\na cat, asleep\t0\na dog\t1\n",
    "e.jsonl": '{"text": "a cat,\\nasleep", "id": 1}\n{"text": null}\n{"text": "a dog"}\n',
    "f.jsonl": '{"story": "a cat, asleep"}\n{"story": "a dog"}\n',
    "g.json": '["a cat, asleep", "a dog"]',
    "h.md": "# Pets\n\n| id | text |\n|---|:--|\n| 1 | a cat, asleep |\n| 2 | a dog |\n",
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_the_text_of_its_column(tmp_path, name):
    (tmp_path / name).write_text(TABLES[name])
    assert sorted(texts(read(tmp_path / name))) == ["a cat, asleep", "a dog"]


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "en,fr\ncat,chat\n"), ("a.jsonl", '{"en": "cat", "fr": "chat"}')]
)
def test_a_table_with_no_plain_choice_asks_for_the_column(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=r"'en', 'fr'\. Name the one to use with --column"):
        read_lines(tmp_path / name)
    assert read_lines(tmp_path / name, column="fr") == {1: "chat"}


def test_lines_that_only_look_like_a_table_stay_lines(tmp_path):
    words = ["ant", "bee", "cat", "dog", "eel", "line", "fox"]
    (tmp_path / "words.csv").write_text("\n".join(words))
    with pytest.warns(UpswingWarning, match="even the first, 'ant'"):
        assert list(read_lines(tmp_path / "words.csv").values()) == words
    prose = [*words, "a | b", "--- | ---", "1 | 2"]
    (tmp_path / "notes.txt").write_text("\n".join(prose))
    assert list(read_lines(tmp_path / "notes.txt").values()) == prose


def test_long_lines_are_counted_and_left_out_whole():
    with pytest.warns(UpswingWarning, match="2 of the 3 lines .* more than 3 tokens, first line 3"):
        corpus = read(["a b c", "", "d e f g", "h i j k l"], max_length=3)
    assert texts(corpus) == ["a b c"]
    assert corpus.vocabulary.tokens == ["a", "b", "c"]
    with pytest.raises(DataError, match="Raise max_length"):
        read(["a b c d"], max_length=3)


def test_rare_tokens_are_counted_and_become_unknown():
    with pytest.warns(UpswingWarning, match=r"4 different tokens.*33\.3% of the text"):
        corpus = read(["a b c", "a b d"], max_vocabulary=2)
    assert texts(corpus) == ["a b <unk>"] * 2
    assert corpus.vocabulary.outputs == 4


def test_markers_in_the_text_are_ordinary_words():
    corpus = read(["<unk> <eos> <pad> $tensor"])
    assert texts(corpus) == ["<unk> <eos> <pad> $tensor"]
    assert corpus.vocabulary.unknown not in corpus.train.ids


def test_a_script_without_spaces_is_pointed_to_characters():
    with pytest.warns(UpswingWarning, match="--tokens char"):
        read(["猫が寝る", "犬が走る", "鳥が飛ぶ"])


def test_held_out_lines_are_apart_from_training(lines):
    corpus = read(lines, held_out=0.25)
    assert len(corpus.held_out) == 24
    assert sorted(texts(corpus) + texts(corpus, "held_out")) == sorted(lines)


def test_lines_of_one_length_fix_the_length():
    assert read(["a b c", "c b a"]).length_range == (3, 3)
    assert read(["a b c", "c b"]).length_range == (1, 3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b" \n\t\n", "empty"), (b"\x1a", "white space|empty"), (bytes(range(128)), "binary")],
)
def test_files_without_text_are_refused(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(DataError, match=f"(is|but) (a )?({cause})"):
        read(tmp_path / "file")


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "large.txt").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(DataError, match="64 MiB"):
        read(tmp_path / "large.txt")


@pytest.mark.parametrize(("source", "cause"), [(["a b", ["c"]], "Line 2"), (7, "not int"), ([], "white space")])
def test_lines_must_be_strings(source, cause):
    with pytest.raises(DataError, match=cause):
        read(source)
