from pathlib import Path

from upswing.base.sites import is_users, users_line


def test_the_users_line_is_the_one_that_called_an_installed_library():
    library = {"users_line": users_line}
    exec(compile("def ask(): return users_line()", "/venv/site-packages/theirs.py", "exec"), library)
    script = {"ask": library["ask"]}
    exec(compile("\nwhere = ask()", str(Path.home() / "train.py"), "exec"), script)
    assert script["where"] == "train.py, line 2"


def test_an_installed_module_may_be_the_users_but_torch_and_python_are_not():
    assert [is_users(name) for name in ("hypothesis.core", "torch.nn", "json")] == [True, False, False]
