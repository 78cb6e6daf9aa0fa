# ruff: noqa: RUF001, E501
import pytest

from upswing.base.errors import DataError, UpswingWarning
from upswing.base.reading import read_text

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")

TEXT = "the caf\u00e9 asks \u20ac5 for it\nsecond line\n"


def read(folder, data, **options):
    (folder / "file").write_bytes(data)
    return read_text(folder / "file", **{"max_bytes": 1000} | options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings_give_the_same_text(tmp_path, encoding, ending):
    assert read(tmp_path, TEXT.replace("\n", ending).encode(encoding)) == TEXT


def test_another_encoding_can_be_named(tmp_path):
    assert read(tmp_path, "\u65e5\u672c".encode("shift-jis"), encoding="shift-jis") == "\u65e5\u672c"


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b" \n", {}, "is empty"),
        (b"PK\x03\x04 sheet", {}, "is a binary file"),
        (b"a" * 1001, {}, "larger than the limit"),
        (TEXT.encode() + b"\xc3", {}, "line 3, is not utf-8"),
        (b"a", {"encoding": "klingon"}, "not an encoding"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, data, options, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, data, **options)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path in tmp_path / "missing", tmp_path:
        with pytest.raises(DataError, match="Cannot read"):
            read_text(path, max_bytes=2**20)


@pytest.mark.parametrize(
    "data", [b"one line\x00\nand two more\n\n", b"one lin\x00e\nand two more\n\n", b"a lone\x00 line"]
)
def test_a_stray_zero_in_utf8_is_not_taken_for_utf16(tmp_path, data):
    assert len(data) % 2 == 0
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(DataError, match="binary"):
        read_text(tmp_path / "file", max_bytes=100)


WESTERN = ["é", "São João, ação", "It’s £5 — ok…", "été à côté", "blåbær på øya", "Þórður á Ísafirði þýðir það",
           "hääyöaie älä lyö", "# résumé\nlr = 0.1\n", "The café is open and the señor is naïve about it."]  # fmt: skip
NATIONAL = {
    "cp1251": "вопрос,ответ\nгде находится ближайшая станция метро,транспорт\nсколько стоит билет до Москвы,цена\n",
    "koi8_r": "кошка спит на ковре у двери\nсобака бежит по дороге домой\nмы читаем новую книгу вечером\n",
    "shift_jis": "input,output\n猫がソファの上で寝ています,動物\n東京の駅はどこにありますか,場所\n今日はとても良い天気ですね,天気\n",
    "gbk": "input,output\n今天的天气很好我们去公园玩,天气\n我想在这个地方吃中国的面条,食物\n他是一个大学生在北京上学,人\n",
    "cp1253": "η γάτα κοιμάται στο χαλί δίπλα στην πόρτα\nο σκύλος τρέχει στον δρόμο για το σπίτι\n",
    "cp1250": "Wczoraj było bardzo ciepło, a dziś może padać.\nMały chłopiec położył książkę na stole i poszedł spać.\n",
}  # fmt: skip


@pytest.mark.parametrize(("encoding", "text"), [*(("cp1252", text) for text in WESTERN), *NATIONAL.items()])
def test_a_guess_is_right_and_is_reported(tmp_path, encoding, text):
    with pytest.warns(UpswingWarning, match="is not UTF-8. It was read as .* --encoding"):
        assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_what_needs_no_guess_is_read_in_silence(tmp_path, encoding):
    assert read(tmp_path, TEXT.encode(encoding)) == TEXT


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "привет"), ("cp932", "text\nこんにちは\n")])
def test_one_word_is_enough(tmp_path, encoding, text):
    assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(("encoding", "end"), [("cp1252", "café"), ("cp1251", "где находится станция метро")])
def test_the_end_of_a_long_file_counts(tmp_path, encoding, end):
    text = "a plain line of text\n" * 20_000 + end
    assert read(tmp_path, text.encode(encoding), max_bytes=2**20) == text


@pytest.mark.parametrize(
    "text", ["naïve", "café €5", "“Hi”—“yo”…", "«\xa0Ça va\xa0?\xa0» ½ °C ±5 µm", "price\n£5\n£6\n———"]
)
def test_too_little_to_tell_by_is_refused_until_the_encoding_is_named(tmp_path, text):
    with pytest.raises(DataError, match=r"in doubt: .* cp1252 gives .* --encoding"):
        read(tmp_path, text.encode("cp1252"))
    assert read(tmp_path, text.encode("cp1252"), encoding="cp1252") == text


def test_terminal_colours_are_text(tmp_path):
    assert read(tmp_path, b"a\x1b[0m ~{ +AGE-") == "a\x1b[0m ~{ +AGE-"
