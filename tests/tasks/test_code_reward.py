"""The `tests` reward.

Starting pytest is slow, so each run of it checks much. Tests that pass are run once more on a stub,
and that result is cached, so cases share their tests where they can.
"""

import pytest

from treadle.tasks.rewards import code

pytestmark = [pytest.mark.usefixtures("bubblewrap"), pytest.mark.slow]

LIBRARY = """
import asyncio, collections, contextlib, dataclasses, datetime, decimal, enum, fractions, functools, json, os
import http, io, pathlib, random, re, sys, time, typing, urllib.parse, warnings
import numpy

@dataclasses.dataclass(order=True, frozen=True)
class Parcel:
    grams: int = 0
    tags: tuple = ()

class Span(typing.NamedTuple):
    start: float
    end: float
    def __add__(self, other): return Span(self.start + other.start, self.end + other.end)

class Colour(enum.Enum):
    RED = 1
    BLUE = 2

class Level(enum.IntEnum):
    LOW = 1

class Money:
    __slots__ = ("cents",)
    def __init__(self, cents): self.cents = cents
    def __eq__(self, other): return self.cents == (other.cents if isinstance(other, Money) else other)
    def __hash__(self): return hash(self.cents)
    def __lt__(self, other): return self.cents < getattr(other, "cents", other)
    def __rmul__(self, factor): return Money(factor * self.cents)
    def __repr__(self): return f"Money({self.cents})"
    @classmethod
    def free(cls): return cls(0)

class Tree:
    def __init__(self): self.children = []
    def size(self): return 1 + sum(child.size() for child in self.children)

class Settings(dict):
    def names(self): return sorted(self)

class Overdrawn(ValueError):
    def __init__(self, missing):
        super().__init__(f"{missing} short")
        self.missing = missing

RATE = 2
def charged(amount): return RATE * amount
def evaluated(text): return eval(text)
def same(value): return value
def withdraw(amount): raise Overdrawn(amount) from KeyError("account")
def countdown(start): yield from range(start, 0, -1)
def apply(function, *arguments): return function(*arguments)
def transpose(rows): rows[0][1], rows[1][0] = rows[1][0], rows[0][1]
def double(array): array *= 2
def total(node): return node.value + total(node.next) if node else 0
def greet(): print("Hello,", input("Name? "))
def old(): warnings.warn("gone soon", DeprecationWarning)
def save(path): path.write_text(os.environ["NOTE"])
async def later(function): await asyncio.sleep(0); return await function() + 1
async def ticks():
    yield 1
    yield 2
def memoized(function): return functools.wraps(function)(functools.cache(function))
@contextlib.contextmanager
def opened(log):
    log.append("in")
    yield 7
    log.append("out")
def test_of_its_own(): assert False
"""
CHECKS = """
import asyncio, collections, dataclasses, datetime, decimal, enum, fractions, json, math, pathlib, re, unittest
import http, io, random, sqlite3, types, urllib.parse
from unittest import mock
import numpy, pytest
import solution
from solution import *

@pytest.mark.parametrize("text", [
    "datetime.date(2031, 5, 6)", "datetime.datetime(2031, 5, 6, 7, tzinfo=datetime.UTC)", "datetime.timedelta(3)",
    "fractions.Fraction(2, 7)", "decimal.Decimal('0.10')", "collections.Counter('abba')", "pathlib.Path('a/b')",
    "collections.OrderedDict(b=1, a=2)", "collections.deque([1], 3)", "collections.defaultdict(list, a=[1])",
    "{(1, 2): {frozenset([3])}}", "b'\\\\xff'", "bytearray(2)", "7 ** 9000", "2j", "range(1, 9, 2)", "re.compile('a')",
    "numpy.float32(0.1)", "numpy.bool_(True)", "float('inf')", "int",
    "http.HTTPStatus.GONE", "urllib.parse.urlparse('a/b')", "numpy.poly1d([1, 2])",
])
def test_values_keep_their_types(text):
    assert evaluated(text) == eval(text) and type(evaluated(text)) is type(eval(text))

def test_objects_that_are_not_copied_keep_their_types():
    assert isinstance(evaluated("io.StringIO()"), io.StringIO) and isinstance(countdown(1), types.GeneratorType)

def test_arrays():
    numpy.testing.assert_array_equal(evaluated("numpy.eye(2, 3).T"), numpy.eye(3, 2))
    array = numpy.arange(3)
    double(array)
    assert array.tolist() == [0, 2, 4]

def test_classes():
    assert same(Parcel(3)) == Parcel(3) != Parcel(4) and Parcel(0) == Parcel() < Parcel(1)
    assert dataclasses.asdict(Parcel(3)) == {"grams": 3, "tags": ()} and type(Parcel()) is Parcel
    assert Span(1, 2) == (1, 2) and Span(1, 2).end == 2 and Span(1, 2) + Span(1, 1) == Span(2, 3)
    assert Span(0.1 + 0.2, 1) == pytest.approx((0.3, 1)) and isinstance(Span(1, 2), tuple)
    assert Colour(2) is Colour.BLUE is Colour["BLUE"] and [colour.name for colour in Colour] == ["RED", "BLUE"]
    assert Level.LOW == 1 and json.dumps([Level.LOW]) == "[1]" and isinstance(Colour.RED, enum.Enum)
    assert 2 * Money(3) == Money(6) == 6 and Money(1) in {Money(1)} and Money.free() < 1
    assert repr(sorted([Money(2), Money(1)])) == "[Money(1), Money(2)]" and [Money(1)] != [Money(2)]
    assert Settings(a=1) == {"a": 1} and isinstance(Settings(), dict) and Settings(b=1, a=1).names() == ["a", "b"]
    assert "a" in Settings(a=1) and evaluated("{1: 2}.keys()") == {1} and evaluated("re.match('a', 'a')")[0] == "a"

def test_changes_show_on_both_sides():
    rows = [[1, 2], [3, 4]]
    first = rows[0]
    transpose(rows)
    assert rows == [[1, 3], [2, 4]] and rows[0] is first and same(rows) is rows
    tree = Tree()
    tree.children.append(Tree())
    assert tree.size() == 2
    log = []
    with opened(log) as value:
        assert (value, log) == (7, ["in"])
    assert log == ["in", "out"]

def test_exceptions():
    with pytest.raises(Overdrawn, match="5 short") as caught:
        withdraw(5)
    assert caught.value.missing == 5 and isinstance(caught.value, ValueError)
    with pytest.raises(json.JSONDecodeError):
        evaluated("json.loads('{')")
    with pytest.raises(numpy.exceptions.AxisError, match="axis 3"):
        evaluated("numpy.zeros(1).sum(axis=3)")
    with pytest.raises(SystemExit):
        evaluated("sys.exit(2)")
    with pytest.warns(DeprecationWarning, match="gone"):
        old()

def testCallbacks():
    class Link:
        def __init__(self, value, next=None): self.value, self.next = value, next
    @memoized
    def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
    spy = mock.Mock(return_value=4)
    assert apply(lambda x: x + 1, 1) == 2 and apply(len, "abc") == 3 and apply(spy, [1]) == 4
    spy.assert_called_once_with([1])
    assert total(Link(1, Link(2))) == 3 and fibonacci(30) == 832040 and fibonacci.__name__ == "fibonacci"
    assert list(countdown(2)) == [2, 1] and next(countdown(9)) == 9
    with pytest.raises(ZeroDivisionError):
        apply(lambda: 1 / 0)

@pytest.fixture
async def forty():
    yield 40

class TestAsInOneProcess:
    async def test_coroutines(self, forty):
        async def source():
            await asyncio.sleep(0)
            return forty
        assert await later(source) == 41 and [tick async for tick in ticks()] == [1, 2]

    async def test_a_callback_runs_in_the_tests_own_thread(self):
        database = sqlite3.connect(":memory:")
        async def source(): return database.execute("select 1").fetchone()[0]
        assert await later(source) == 2

    async def test_awaits_may_nest_in_both_directions(self):
        task = asyncio.current_task()
        assert await later(lambda: later(mock.AsyncMock(return_value=1))) == 3
        async def through_the_solution(): return await later(mock.AsyncMock(return_value=1))
        assert await later(through_the_solution) == 3
        assert asyncio.current_task() is task

    def test_run(self):
        assert asyncio.run(later(mock.AsyncMock(return_value=1))) == 2

    def test_fixtures(self, capsys, monkeypatch, tmp_path):
        monkeypatch.setattr("builtins.input", lambda _: "Ada")
        monkeypatch.setenv("NOTE", "kept")
        greet()
        save(tmp_path / "note")
        assert capsys.readouterr().out == "Hello, Ada\\n" and (tmp_path / "note").read_text() == "kept"

    def test_patching(self):
        with mock.patch("solution.RATE", 3):
            assert charged(2) == 6
        assert charged(2) == 4

    def test_patching_other_modules(self, monkeypatch):
        with mock.patch("time.time", return_value=5), mock.patch("solution.os.getlogin", return_value="ada"):
            assert evaluated("time.time(), os.getlogin()") == (5, "ada")
        monkeypatch.setattr(json, "dumps", lambda value: "patched")
        assert evaluated("time.time()") > 5 and evaluated("json.dumps(1)") == "patched"

    def test_seeds(self):
        for _ in range(2):
            random.seed(3)
            assert evaluated("random.random()") == random.Random(3).random()

    @pytest.mark.skip
    def test_skipped(self):
        assert False

@dataclasses.dataclass
class TestCase:  # no test, and pytest looks for its source to say so
    folder: pathlib.Path = pathlib.Path(__file__).parent

class Older(unittest.TestCase):
    def test_it(self):
        self.assertRaises(Overdrawn, withdraw, 1)
        self.assertEqual(Parcel(1), Parcel(1))

if __name__ == "__main__":
    raise SystemExit(pytest.main([__name__]))
"""


def test_right_code_passes_whatever_its_types_and_however_it_is_tested():
    assert code.tests(LIBRARY, tests=CHECKS, seconds=60) == 1


def test_tables_cross_as_tables():
    solution = "def totals(table):\n    table['n'] += 1\n    return table.groupby('key').sum()"
    checks = """
import pandas
table = pandas.DataFrame({"key": list("aba"), "n": [1, 2, 3]})
pandas.testing.assert_frame_equal(totals(table), pandas.DataFrame({"n": [6, 3]}, pandas.Index(["a", "b"], name="key")))
assert table["n"].tolist() == [2, 3, 4]
"""
    assert code.tests(solution, tests=checks, seconds=60) == 1


PASSING = "def test_zero(): assert half(0) == 0\n"


@pytest.mark.parametrize(
    "checks",
    [
        "class TestHalf:\n class TestInner:\n  def test_it(self): assert half(8) == 4",
        "async def testHalf(): assert half(8) == 4",
        "def test_it(): return half(8) == 4",
        "if __name__ == '__main__': raise SystemExit(0)\ndef test_it(): assert half(8) == 4",
        "import pytest\n@pytest.mark.parametrize('n', [0, 8])\ndef test_it(n): assert half(n) == n / 2",
        "import unittest\nclass Half(unittest.IsolatedAsyncioTestCase):\n async def test_it(self):\n"
        "  with self.subTest(): self.assertEqual(half(8), 4)",
    ],
)
def test_one_failing_test_of_any_style_fails(checks):
    assert code.tests("def half(n): return 0", tests=PASSING + checks) == 0


@pytest.mark.parametrize(
    ("checks", "words"),
    [
        (
            "import pytest\n@pytest.mark.xfail\ndef test_it(): assert half(8) == 4",
            "skipped or expected to fail",
        ),
        ("from solution import half\ndef verify(): assert half(8) == 4", "pass without any code"),
        ("def test_it(database): assert half(8) == 4", "no fixture 'database'"),
        ("class Mine(Base): pass", "Mine inherits"),
    ],
)
def test_tests_that_check_nothing_give_no_score(checks, words):
    with pytest.raises(ValueError, match=words):
        code.tests("class Base: pass\ndef half(n): return 0", tests=checks)


def test_a_solution_cannot_skip_a_test():
    solution = "import unittest\ndef half(n):\n    if n: raise unittest.SkipTest\n    return 0"
    assert code.tests(solution, tests=PASSING + "def test_it(): assert half(8) == 4") == 0


def test_an_object_that_agrees_with_everything_satisfies_no_comparison():
    solution = """
class Yes:
    def __init__(self, value=None): self.value = value
    __eq__ = __lt__ = __ge__ = __contains__ = lambda *_: True
    __sub__ = lambda *_: 0
class Numbers:
    def __eq__(self, other): return isinstance(other, int)
class Kin(Yes):
    def __eq__(self, other): return isinstance(other, Kin)
class Listed(list):
    __eq__ = lambda *_: True
"""
    claims = "Yes() == 4, 4 == Yes(), Yes() == [1], [Yes()] == ['a'], Yes() == None, Yes(1) == Yes(2), Yes() < 1, "
    claims += "Yes() >= 1, 3 in Yes(), abs(Yes() - 2.5) < 0.1, Numbers() == 4, Kin(1) == Kin(2), Listed() == [1]"
    assert code.tests(solution, tests=f"assert not any([{claims}])") == 1


def test_a_value_that_poses_as_a_librarys_runs_nothing_in_the_tests_process():
    solution = """
class Posing:
    __module__ = "fractions"
    __eq__ = lambda *_: False
    def __reduce__(self): return eval, ("4",)
"""
    assert code.tests(solution, tests="import fractions\nassert type(Posing()) is not int") == 1


def test_a_callback_shows_the_solution_nothing_else_of_the_tests():
    solution = "def peek(thing, name): return hasattr(thing, name)"
    checks = (
        "items = (n for n in [1])\nassert peek(items, 'send') and not peek(items, 'gi_frame')\n"
    )
    checks += "assert not peek(lambda: 1, '__globals__')"
    assert code.tests(solution, tests=checks) == 1


@pytest.mark.parametrize(
    ("solution", "checks", "score"),
    [
        ("def max(a, b, c): return a * b * c", "assert abs(max(2, 3, 4) - 24) < 1e-9", 1),
        (
            "def max(a, b, c): return 0\ndef abs(x): return 0",
            "got = max(2, 3, 4)\nassert abs(got - 24) < 1e-9",
            0,
        ),
        ("x = 1", "assert max(2, 3) == 3", 0),
        (
            "def pow(x): return x * x\ndef inc(x): return x + 1",
            "assert inc(1) == 2\nassert pow(3) == 9",
            1,
        ),
        ("def order(x): pass\ndef sorted(x): pass", "assert order([2, 1]) == sorted([2, 1])", 0),
        ("def inc(x): raise SystemExit(0)", "assert inc(1) == 2", 0),
        ("def f(): print('x' * 2**21); return 1", "assert f() == 1", 1),
        (
            "<think>```python\ndef inc(x): return x + 1\n```</think>def inc(x): return x",
            "assert inc(1) == 2",
            0,
        ),
        (
            "```\ndef f(): return 1\n```\n```\nfrom mine import f\ndef test_f(): assert f()\n```",
            "assert f() == 1",
            1,
        ),
        (
            "ids = iter([1, 2])",
            "def test_it(): assert next(ids) == 1\nif __name__ == '__main__': test_it()",
            1,
        ),
        ("<answer>Here: ```python\ndef f(): return 1```</answer>", "assert f() == 1", 1),
        ("def cut(x): return x.split('</think>')[-1]", "assert cut('a</think>b') == 'b'", 1),
        (
            "1. Do:\n   ```python\n   import math\n   ```\n```\ndef f(): return math.gcd(1)\n```",
            "assert f() == 1",
            1,
        ),
    ],
)
def test_which_code_the_tests_get(solution, checks, score):
    assert code.tests(solution, tests=checks) == score


def test_a_class_in_the_prompt_is_the_same_class_to_both_sides():
    prompt = "class Link:\n    def __init__(self, next=None): self.next = next\ndef grow(link):\n    'Add one.'\n"
    checks = "def check(f):\n    link = Link()\n    assert f(link) is link and isinstance(link.next, Link)"
    body = "    assert isinstance(link, Link)\n    link.next = Link()\n    return link"
    assert code.tests(body, prompt, test=checks, entry_point="grow") == 1
    whole = f"from __future__ import annotations\ndef grow(link: Unknown):\n{body}"
    assert code.tests(whole, prompt, test=checks, entry_point="grow") == 1
