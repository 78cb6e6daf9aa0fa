"""Random envs against Python. `random_envs.py` tries more seeds, and shrinks what fails."""

import pytest

from tests.compiler.env_frontend.random_envs import ENV, STEPS, compare, shrunk, source_of

SEEDS = range(24)
# What longer runs have found: the fields, and the body of the step.
FOUND = {
    "a member of a constant set is kept": ("self.s = {(0, 1), 2, 16}", "self.log.append(self.s.pop()); self.begin()"),
    "a view of either of two kinds of dict": (
        "self.d = {0: 1}",
        "self.d.update(self.d); self.d = collections.defaultdict(int, a=action)",
    ),
    "a loop carries what was first taken for a table": (
        "self.xs, self.ys, self.zs = [], [1, 2], []",
        "for _ in range(action): self.zs, self.xs = self.xs, self.ys",
    ),
}


def test_random_envs_agree_with_python_and_are_mostly_compiled():
    in_python = [compare(source_of(seed)).total() for seed in SEEDS]
    assert sum(in_python) < 0.1 * STEPS * len(SEEDS)


@pytest.mark.parametrize("name", FOUND)
def test_what_it_once_found_is_compiled(name):
    fields, body = FOUND[name]
    assert not compare(f"{ENV.format(fields=' ' * 8 + fields)}    def first(self, action):\n        {body}")


def test_shrinking_keeps_only_what_fails():
    source = next(source for source in map(source_of, SEEDS) if "        for " in source)
    small = shrunk(source, lambda each: "        for " in each)
    assert small.count("        for ") == 1 and len(small) < len(source)
