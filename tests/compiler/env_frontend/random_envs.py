"""Random env classes, from a grammar whose symbols are types.

`python -m tests.compiler.env_frontend.random_envs FIRST LAST` tries those seeds, and shrinks each env that differs.
"""

import ast
import gc
import multiprocessing
import random
import re
import resource
import sys
import textwrap
import warnings
from collections import Counter

from tests.compiler.env_frontend.twins import agree, from_source, play
from upswing.base.errors import EnvError

STEPS, SIZES = 48, {"envs": 2, "rollouts": 2, "steps": 12}
PRELUDE = """
import collections, dataclasses, enum, heapq

class Colour(enum.Enum):
    RED, BLUE = 1, 2

@dataclasses.dataclass
class Unit:
    health: int
    items: list

    def hit(self, damage):
        self.health = (self.health - damage) % 11
        return self.health < 3

def evens(numbers):
    for number in numbers:
        if number % 2 == 0:
            yield number

def either(choice, a, b):
    fresh = [choice % 5, 1]
    if choice % 3 == 0:
        return fresh, fresh
    return (fresh, [2, 3]) if choice % 3 == 1 else (a, b)

def push(numbers, number):
    if len(numbers) < 7:
        numbers.append(number % 9)

TABLE, MOVES = [3, 1, 4, 1, 5, 9, 2], {0: (0, 1), 1: (1, 0), 2: (0, -1), 3: (-1, 0)}
"""
# For each type: its variables, and what it may be at first.
VARIABLES = {
    "int": ("i j self.n self.m", "0|3|-2"),
    "float": ("x self.x", "0.5|-1.25"),
    "word": ("w self.w", "'a'|'b'"),
    "pair": ("p self.p", "(1, 2)|(0, 0)"),
    "any": ("u v self.v", "None|0|'a'|(1, 2)"),
    "list": ("xs ys self.xs self.ys", "[]|[1, 2]|[4, 0, 2]"),
    "rows": ("rows self.rows", "[[0], [1, 2]]|[[3, 1]]"),
    "queue": ("self.queue", "collections.deque([1])|collections.deque([2, 0], 3)"),
    "dict": ("d self.d", "{}|{'a': 1, 'b': 2}|{0: 1}|collections.defaultdict(int)|collections.OrderedDict(a=3)"),
    "set": ("s self.s", "set()|{1, 9}|{(0, 1), 2, 16}"),
    "unit": ("unit self.unit", "Unit(5, [])"),
    "vector": ("a self.a", "np.zeros(3)|np.arange(3)|np.ones(3, np.float32)"),
    "grid": ("self.grid", "np.zeros((3, 4), int)|np.ones((3, 4), np.int8)"),
}
# `<type>` is an expression of that type, and `<=type>` one of its variables. Those before `||` contain no others.
EXPRESSIONS = {
    "int": """action | self.age | 0 | 1 | 2 | -1 | 5 | int(self.np_random.integers(7))
        || (<int> + <int>) | (<int> - <int>) | (<int> * <int> % 13) | (<int> // 2) | (<int> % 5) | len(<list>)
        | len(<dict>) | len(<set>) | (<int> if <bool> else <int>) | (<int> or <int>) | (<int> and <int>)
        | max(<int>, <int>) | abs(<int>) | sum(<list>) % 17 | <pair>[<int> % 2] | (<list> or [7])[-1]
        | TABLE[<int> % 7] | <dict>.get(<key>, <int>) | <unit>.health | int(<bool>)
        | int(<=grid>[<int> % 3, <int> % 4]) | (j := <int> % 19) | max(<list>, default=0)
        | next((k for k in <ints> if k > <int>), -1) | sum(k * <int> for k in <ints> if k != <int>) % 23
        | <list>.count(<int>) | (lambda k: k + <int>)(<int>) | <call>""",
    "float": """0.25 | -1.5 | self.np_random.random() || (<float> + <int>) | (<float> * 0.5) | (<float> - <float>)
        | (<int> / 4) | min(<float>, <float>) | float(<vector>[<int> % 3]) | (<float> if <bool> else <float>)""",
    "bool": """action > 1 | action == 2 | self.age % 2 == 0 | action % 2 == 1
        || <int> < <int> | <int> == <int> | <int> <= <int> < <int> | (not <bool>) | (<bool> and <bool>)
        | (<bool> or <bool>) | <float> > <float> | <int> in <list> | <key> in <dict> | <member> not in <set>
        | <int> in {1, 2, 5} | <word> == <word> | <pair> < <pair> | <any> is None | bool(<list>)
        | <=list> is <=list> | <list> == <list> | any(k > <int> for k in <ints>) | isinstance(<any>, int)
        | <unit>.hit(<int>) | <set> <= <set> | <word> in ('a', 'c')""",
    "word": "'a' | 'b' | 'c' || ('a', 'b', 'c')[<int> % 3] | (<word> if <bool> else <word>)",
    "pair": "(0, 1) || (<int> % 7, <int> % 5) | MOVES[<int> % 4] | <pair>[::-1] | (<pair> if <bool> else <pair>)",
    "any": """None | Colour.RED | True || <int> % 9 | <float> | <word> | <pair> | <list> | (<any> if <bool> else <any>)
        | <dict>.get(<key>) | np.int64(<int>) | (<bool> and <word>) | <vector>""",
    "key": "'a' | 1 | 1.0 | True | Colour.BLUE | None || <int> % 6 | <word> | <word> | <pair> | np.int64(<int> % 3)",
    "member": "8 | 0.5 || <int> * 4 % 37 | <int> % 20 | <pair>",
    "list": """[] | [1, 0]
        || [<int>, <int>] | [<int>] * (<int> % 3) | (<list> + <list>)[:6] | <list>[<int>:] | <list>[::-1]
        | [k + <int> % 3 for k in <ints>] | [k for k in <ints> if k > <int>] | sorted(<ints>) | list(<ints>)
        | [*<list>, <int>][-5:] | (<list> if <bool> else <list>) | (<list> or <list>) | <unit>.items
        | <rows>[<int> % 1 - 1] | [k for row in <rows> for k in row][:6]""",
    "ints": """range(3) | (2, 0, 5) | TABLE
        || <list> | <list> | range(<int> % 6) | range(<int> % 7, 0, -2) | <pair> | <=queue> | <dict>.values()
        | evens(<ints>) | (k + 1 for k in <ints>) | (k - n for n, k in enumerate(<ints>))""",
    "rows": "[[1]] || [<list>, <list>] | [<list>] * 2 | [[k] for k in range(<int> % 3 + 1)]",
    "queue": "collections.deque() || collections.deque(<ints>, 4)",
    "dict": """{}
        || {<key>: <int>} | {'a': <int>, 'b': <int>} | {k: <int> for k in <ints>} | dict(<dict>) | <dict>.copy()
        | {**<dict>, <key>: <int>} | {k: n for k, n in <dict>.items() if n != <int>}
        | (<dict> if <bool> else <dict>)""",
    "set": """set() | {3, 11, 19} || {<member>, <member>} | set(<ints>) | {k * 8 % 41 for k in <ints>} | <set>.copy()
        | <set>.union(<set>) | (<set> & <set>) | (<set> - <set>) | (<set> ^ <set>)""",
    "unit": "Unit(1, []) || Unit(<int> % 11, <list>) | (<unit> if <bool> else <unit>)",
    "vector": """np.ones(3) || np.array([<int>, 1, <int>]) | np.clip(<vector> + <float>, -9, 9) | <vector>[::-1]
        | <vector>.copy() | <=grid>[:, <int> % 4] | (<vector> if <bool> else <vector>)""",
    "grid": "np.eye(3, 4, dtype=int) || np.roll(<=grid>, 1, axis=0)",
}
# `;` ends a line, and `<block>` is some statements on the next ones.
STATEMENTS = """<=int> = <int> % 29 | <=int> = <int> % 29 | <=float> = <float> % 8 | <=word> = <word>
    | <=pair> = <pair> | <=any> = <any> | <=any> = <any> | <=list> = <list> | <=list> = <list> | <=rows> = <rows>
    | <=dict> = <dict> | <=set> = <set> | <=unit> = <unit> | <=vector> = <vector> | <=grid> = <grid>
    | <=queue> = <queue> | <=int> ^= <int> % 8 | <=int>, <=int> = <pair> | <=list>, <=list> = <list>, <list>
    | <=int>, *ys = [<int> % 9] + <list> | log(<any>) | log(<int>) | log(<bool>) | log(list(<set>))
    | push(<=list>, <int>) | push(<list>, <int>) | push(<=queue>, <int>) | self.queue.rotate(<int>) | <=list>.sort()
    | <=list>.reverse() | <=list>.clear() | del <=list>[<int>:<int>] | <=list>[:1] = [<int> % 9]
    | if len(self.queue) < 6: self.queue.appendleft(<int> % 9) | if self.d: log(self.d.popitem())
    | if self.queue: del self.queue[<int> % len(self.queue)] | <=list>, <=list> = either(<int>, <list>, <list>)
    | if ys: ys[0] = <int> % 9 | if xs: xs[-1] = <int> % 9 | if rows[0]: rows[0][0] = <int> % 9 | d['a'] = <int> % 9
    | log(<call>) | log(<call>) | walker = iter(<list>);log(next(walker, 8));log(sum(walker))
    | <=dict>[<key>] = <int> % 9 | <=dict>[<key>] = <int> % 9 | <=dict>.pop(<key>, None)
    | log(<=dict>.setdefault(<key>, 4)) | <=dict>.update(<dict>) | <=dict>.clear() | <=set>.add(<member>)
    | <=set>.add(<member>) | <=set>.discard(<member>) | <=set>.update(<ints>) | <=set> -= <set>
    | <=vector>[<int> % 3] = <int> % 9 | <=grid>[<int> % 3, <int> % 4] = <int> % 9 | <=unit>.health = <int> % 11
    | if xs: xs[<int> % len(xs)] = <int> % 9 | if self.xs: log(self.xs.pop(<int> % len(self.xs)))
    | if self.s: log(self.s.pop()) | if self.queue: log(self.queue.popleft())
    | if len(self.ys) < 7: heapq.heappush(self.ys, <int> % 9) | <jump> | <jump> | <risk>
    || if <bool>:<block> | if <bool>:<block> | if <bool>:<block>else:<block>
    | if <bool>:<block>elif <bool>:<block>else:<block> | for <=int> in <ints>:<loop> | for i in <ints>:<loop>
    | for j in <ints>:<loop>else:<block> | for u in <dict>:<loop> | for v, i in <dict>.items():<loop>
    | for u in <set>:<loop> | for ys in <rows>:<loop> | for i, j in zip(<list>, <list>):<loop>
    | <fuel> = 4;while (<fuel> := <fuel> - 1) > 0 and <bool>:<loop> | try:<block>    <risky>;except LookupError:<block>
    | try:;    <risky>;except KeyError:<block>else:<block> | try:<block>finally:<block>
    | match <any>:;    case None: log(1);    case (i, j) if <bool>: log(i);    case 'a': log(2);    case int(): log(3)
    | def inner(k):;    nonlocal i, xs<body>log(inner(<int>))
    | def <deep>(k):;    nonlocal j, ys;    if k <= 0: return <any><body>    return <deep>(k - 1);<deep>(action)"""
RISKY = """log(<list>[<int>]) | log(<dict>[<key>]) | del <=dict>[<key>] | <=dict>[<key>] += 1 | <=list>[<int>] = 1
    | <=set>.remove(<member>) | if <bool>: raise KeyError(<int>) | assert <int> != 3 | log(6 // <int>)"""
PEEKS = {"xs": "tuple(xs)", "ys": "tuple(ys)", "rows": "tuple(rows[0])", "d": "tuple(d.items())"}
ENV = """
class Env(Base):
    def begin(self):
        self.errors = 0
{fields}
    def act(self, action):
        self.log = []
        return self.first(action)
"""
GUARDED = """try:
            return self.first(action)
        except Exception:
            self.errors += 1"""


def _choices(text):
    return [[choice.strip() for choice in re.sub(r"\s*\n\s*", " ", part).split(" | ")] for part in text.split("||")]


class Grammar:
    """Each env uses a few of the types and statements, so that these often meet one another.

    Some keep their lists and dicts out of the env, since those that are only local are compiled in another way.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.left_out = set(self.random.sample(sorted(VARIABLES.keys() - {"int", "list", "any", "pair", "word"}), 5))
        self.statements = [self.random.sample(each, len(each) // 2) for each in _choices(STATEMENTS)]
        self.is_local, self.may_call, self.in_loop = self.random.random() < 0.3, False, False

    def pick(self, choices):
        def is_allowed(choice):
            return not self.left_out & set(re.findall(r"<=?(\w+)>", choice))

        return self.random.choice([choice for choice in choices if is_allowed(choice)])

    def expand(self, template, depth):
        return re.sub(r"<(=?)(\w+)>", lambda found: self.symbol(found[2], depth, is_target=bool(found[1])), template)

    def symbol(self, name, depth, *, is_target):
        if name in ("block", "loop", "body"):
            outer = self.in_loop
            self.in_loop = name == "loop" or (outer and name == "block")
            block, self.in_loop = self.block(depth - 1, self.random.randint(1, 3)), outer
            return f"\n{textwrap.indent(block, '    ')}\n"
        if name == "jump":
            jump = self.random.choice(["break", "continue"] * self.in_loop + ["return <int> % 31"])
            return self.expand(f"if <bool>: {jump}", 1)
        if name in ("risk", "risky"):
            return self.expand(
                self.pick(_choices(RISKY)[0]) if name == "risky" or self.random.random() < 0.3 else "pass", 1
            )
        if name in ("fuel", "deep"):  # Those within must not share it.
            return f"{name}_{depth}"
        if name == "call":
            return "(self.second(action) or 0)" if self.may_call else "4"
        if is_target or (name in VARIABLES and self.random.random() < 0.5):
            is_local = self.is_local and name in ("list", "rows", "dict", "any")
            return self.random.choice([each for each in VARIABLES[name][0].split() if not (is_local and "." in each)])
        simple, compound = _choices(EXPRESSIONS[name])
        is_compound = depth > 0 and self.random.random() < 0.8
        text = self.expand(self.pick(compound if is_compound else simple), min(depth, 2) - 1)
        return f"({text})" if is_compound or name == "bool" else text

    def block(self, depth, size):
        simple, compound = self.statements
        templates = [self.pick(compound if depth > 0 and self.random.random() < 0.45 else simple) for _ in range(size)]
        return "\n".join(
            self.expand(each.replace(";", "\n"), max(depth, 1) if each in simple else depth) for each in templates
        )

    def first_values(self, body, *, of_fields):
        """Only for the variables that `body` names."""
        for names, values in VARIABLES.values():
            for name in names.split():
                if name.startswith("self.") == of_fields and re.search(rf"(?<![\w.]){name}\b", body):
                    yield f"{name} = {self.random.choice(values.split('|'))}"

    def method(self, name, size):
        body = self.block(2, size)
        starts = list(self.first_values(body, of_fields=False))
        names = [line.split()[0] for line in starts if self.is_local or self.random.random() < 0.6]
        ending = (
            f"self.{name}_locals = [{', '.join(PEEKS.get(each, each) if self.is_local else each for each in names)}]"
        )
        lines = "\n".join([*starts, body, ending, "return 1"]).replace("log(", "self.log.append(")
        return f"def {name}(self, action):\n{textwrap.indent(lines, '    ')}\n"

    def source(self):
        second = self.method("second", 3)
        self.may_call = True
        methods = self.method("first", self.random.randint(3, 6))
        methods += second if "self.second(" in methods else ""
        fields = textwrap.indent("\n".join(self.first_values(methods, of_fields=True)), " " * 8)
        return ENV.format(fields=fields) + textwrap.indent(methods, "    ")


def source_of(seed):
    """Python refuses a few programs, such as those with a `:=` in a comprehension's iterable, and some raise."""
    grammar = Grammar(seed)
    while not _is_valid(source := grammar.source()):
        pass
    try:
        play(from_source(PRELUDE + source)["Env"], compiled=False, **SIZES)
    except Exception:
        return source.replace("return self.first(action)", GUARDED)
    return source


def _is_valid(source):
    try:
        return bool(compile(source, "", "exec"))
    except SyntaxError:
        return False


def compare(source):
    """How many of the `STEPS` Python played, for each reason."""
    env = from_source(PRELUDE + source)["Env"]
    try:
        return Counter(agree(env, python_steps=None, resumes=True, **SIZES).in_python)
    except EnvError as error:  # Some raise at every step.
        return Counter({str(error): STEPS})


def shrunk(source, fails):
    """Takes out statements, and puts parts in place of their wholes, for as long as it still fails."""
    k = 0
    while k < len(smaller := list(_smaller(source))):
        if _is_valid(smaller[k]) and fails(smaller[k]):
            source = smaller[k]
        else:
            k += 1
    return source


def _smaller(source):
    tree = ast.parse(source)
    for node in (each for method in tree.body[0].body[2:] for each in ast.walk(method)):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list):
                for k in reversed(range(len(block))):
                    for instead in ([], *([block[k].body] if hasattr(block[k], "body") else [])):
                        setattr(node, field, block[:k] + instead + block[k + 1 :])
                        yield ast.unparse(tree)
                setattr(node, field, block)


def _outcome(source):
    """In a process of its own, since wrong code may crash or hang."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
        try:
            theirs.send(compare(source))
        except Exception as error:
            theirs.send(f"{type(error).__name__}: {str(error)[:600]}")

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return "Crashed or hung"
    finally:
        process.kill()
        process.join()


if __name__ == "__main__":
    gc.freeze()
    warnings.simplefilter("ignore", SyntaxWarning)
    compare(ENV.format(fields="") + "    def first(self, action): return action")  # Loads the kernels once.
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, outcome := _outcome(source_of(seed)), flush=True)
        if isinstance(outcome, str):
            print(shrunk(source_of(seed), lambda each, kind=outcome[:8]: _outcome(each)[:8] == kind), flush=True)
