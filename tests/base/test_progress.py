import sys

from tests import toys
from upswing.base.progress import Progress


def show(**options):
    with Progress("job", 3000, unit="steps", **options) as progress:
        for done in (1000, 2000, 3000):
            progress.update(done, {"return": 12.345678}, {"env": done, "learn": 9000 + 3 * done})


def test_off_a_terminal_it_prints_the_first_and_last_state_as_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr("upswing.base.progress.time", toys.clock(0.01))
    show()
    out, err = capsys.readouterr()
    first, last = err.splitlines()
    assert out == ""
    assert first == "job 1,000/3,000 steps | return 12.35"  # The first update's pace would be that of compiling.
    assert last.startswith("job 3,000/3,000 steps | return 12.35 | ")
    assert last.endswith("took 1s | time: env 25%, learn 75%")


def test_on_a_terminal_it_redraws_in_place(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    show()
    err = capsys.readouterr().err
    assert "\x1b[2K" in err
    assert "3,000/3,000 steps" in err


def test_it_can_be_silent(capsys):
    show(enabled=False)
    assert capsys.readouterr() == ("", "")
