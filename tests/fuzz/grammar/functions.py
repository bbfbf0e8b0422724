"""Nested functions, recursion, generators and classes. `fuzz.library` has the helpers that do not vary."""

from fuzz.grammar.control import FAILURES, MANAGERS
from fuzz.grammar.theme import Theme, Variable

FUNCTIONS = Theme(
    {
        "compound": ["<int_function>", "<int_function>", "<vector_function>", "<closure_maker>"],
        "scope": ["<locals>", "<nonlocals>"],
        "decorator": ["", "", "@plus_one"],
        "int_function": [
            """\
<decorator>
def helper$(given, extra=<int>, *, named=1):
    <scope>
    <int_name> = given + extra - named
    <block:int_function>
    return <int>
<simple>
<int_name> = helper$<arguments>""",
            """\
def helper$(*given, **named):
    <nonlocals>
    <int_name> = given[-1] + len(named)
    <block:int_function>
    return <int>
for _ in <iterable>:
    <int_name> = helper$<arguments>""",
        ],
        "arguments": ["(<int>)", "(<int>, <int>)", "(<int>, named=<int>)", "(*(<int>, 2), **{'named': <int>})"],
        "vector_function": [
            """\
def helper$(given, /):
    <scope>
    <vector_name> = given
    <block:vector_function>
    return <vector>
<vector_name> = helper$(<vector>)"""
        ],
        "closure_maker": [
            """\
def make$(total):
    def add(step):
        nonlocal total
        total += step
        return total
    return add
add$ = make$(<int>)
<for_head>
    <int_name> = add$(<int>)
    <block:loop>"""
        ],
        "int": [
            "action(<int>)",
            "(lambda i, j=<int>: <int>)(<int>)",
            "functools.partial(weigh, two=<int>)(<int>)",
            "(abs, checked, operator.neg)[<int> % 3](<int>)",
            "operator.itemgetter(1)((<int>, <int>))",
        ],
        "simple": ["action = abs", "action = lambda i: i + <plain_int>", "action = functools.partial(max, <int>)"],
    },
    {"action": Variable(["abs", "lambda given: given + n"], "action(-1)")},
)

RECURSION = Theme(
    {
        "compound": [
            """\
def down$(depth, given):
    <scope>
    if depth <= 0:
        return given
    <int_name> = given + depth
    <block:int_function>
    <int_name> = down$(depth - 1, <int>)
    return <int> + <int_name>
<int_name> = down$(<trips>, <int>)""",
            """\
def down$(depth, given):
    <scope>
    <vector_name> = given
    <block:vector_function>
    return down$(depth - 1, <vector>) if depth > 0 else <vector>
<vector_name> = down$(<trips>, <vector>)""",
            """\
def down$(depth):
    <scope>
    if depth == <int> % 2:
        <raise>
    if depth > 0:
        try:
            <int_name> = down$(depth - 1) + 1
        except Exception:
            <simple_in_function>
    return <int> + depth
<int_name> = down$(<trips>)""",
            """\
def even$(depth):
    return <int> if depth <= 0 else odd$(depth - 1) + 1
def odd$(depth):
    <nonlocals>
    <block:int_function>
    return even$(depth - 1) if depth > 0 else <int>
<int_name> = even$(<trips>)""",
        ],
        "scope": ["<locals>", "<nonlocals>"],
        "simple_in_function": ["<int_name> = <int>", "return -depth", "print($, depth)"],
        "int": ["fibonacci(<int> % 5)"],
        "vector": ["descend(<vector>, <int> % 3)"],
    },
    needs=(FAILURES,),
)

GENERATORS = Theme(
    {
        "scope": ["<locals>", "<nonlocals>"],
        "compound": [
            "def source$():\n    <scope>\n    <yields>\nfor <int_name> in source$():\n    <block:loop>",
            """\
def source$():
    <scope>
    <yields>
for <int_name> in source$():
    <note>
    if <test>:
        break""",
            "def source$():\n    <scope>\n    <yields>\n<int_name> = sum(source$())",
            """\
def source$():
    <scope>
    <yields>
running$ = source$()
<int_name> = next(running$, <int>)
if <test>:
    <int_name> = next(running$, -1)
running$.close()""",
            """\
running$ = totals(<int>)
next(running$)
for _ in <iterable>:
    <int_name> = running$.send(<int>)
    <block:loop>""",
            "running$ = totals(<int>)\nnext(running$)\n<int_name> = running$.throw(Stop(<int>))",
        ],
        "yields": [
            "<yielding>",
            "<yielding>",
            "try:\n    <yielding>\nfinally:\n    print($)",
            "with Announce($):\n    <yielding>",
        ],
        "yielding": [
            "yield <int>\n<block:generator>",
            "for <int_name> in <plain_iterable>:\n    yield <int>\n    <block:generator>",
            "if <test>:\n    yield <int>\n<block:generator>\nyield <int>",
        ],
        "iterable": ["evens(n)"],
    },
    needs=(MANAGERS,),
)

CLASSES = Theme(
    {
        "plain_box": ["box"],
        "box": [
            "Box(<int>)",
            "Crate(<int>)",
            "(<box> + <box>)",
            "(<int> + <box>)",
            "copy.copy(<box>)",
            "Box.of(<int>)",
        ],
        "int": [
            "<box>.value",
            "<box>.double",
            "<box>.bump(<int>)",
            "<box>[<int>]",
            "<box>(<int>)",
            "getattr(box, 'extra', <int>)",
            "spot.left",
            "spot.norm()",
            "operator.attrgetter('right')(spot)",
            "types.SimpleNamespace(field=<int>).field",
        ],
        "test": [
            "<box>",
            "<box> < <box>",
            "isinstance(box, Crate)",
            "hasattr(box, 'extra')",
            "spot == Point(n, <int>)",
        ],
        "plain_value": ["Point(<int>, <int>)"],
        "simple": [
            "box = <box>",
            "box.value = <int>",
            "box.value += <int>",
            "box.double = <int>",
            "box.extra = <int>",
            "box += <int>",
            "box.bump(<int>)",
            "setattr(box, 'value', <int>)",
            "if hasattr(box, 'extra'):\n    del box.extra",
            "other$ = box\nother$.value -= 1",
            "spot.left = <int>",
            "spot = Point(<int>, spot.left)",
            "spot = dataclasses.replace(spot, right=<int>)",
            "print(box, spot)",
        ],
        # Capture refuses a class that is defined in a run-time loop.
        "opening": [
            """\
class Local$(Box):
    step = 2
    def bump(this, by):
        <locals>
        <block:int_function>
        return super().bump(by + this.step)
<int_name> = Local$(<int>).bump(<int>)""",
            "@dataclasses.dataclass\nclass Local$:\n    first: int\n    second: int = 2\ni = Local$(<int>).second",
        ],
    },
    {"box": Variable(["Box(n)", "Crate(1)"], "box.value"), "spot": Variable(["Point(n, d)"])},
)

PROTOCOLS = Theme(
    {
        "int": [
            "gauge.level",
            "gauge.anything",
            "gauge.squared",
            "(-gauge)",
            "int(gauge)",
            "round(gauge)",
            "(<int> @ gauge)",
            "len(gauge)",
            "PRIMES[gauge]",
            "Version(<int>, <int>).total",
            "max(Version(<int>), Version(n, d)).minor",
            "Slim(<int>).only",
            "len(vars(gauge))",
            "len(type(gauge).__name__)",
        ],
        "test": [
            "gauge",
            "<int> in gauge",
            "Version(<int>) <relation> Version(<int>, 1)",
            "isinstance(gauge, collections.abc.Sized)",
            "gauge != <int>",
        ],
        "iterable": ["gauge", "reversed(gauge)"],
        "simple": [
            "gauge.level = <int>",
            "gauge = Gauge(<int>)",
            "gauge[<int>] = <int>",
            "del gauge[<int>]",
            "gauge = copy.deepcopy(gauge)",
            "print(f'{gauge:wide} {gauge!s}')",
            "try:\n    <mistake>\nexcept (TypeError, AttributeError):\n    <simple>",
        ],
        # Errors that Python itself raises.
        "mistake": [
            "Version(<int>).major = 1",
            "Slim(<int>).other = 1",
            "<int_name> = checked(*(1,) * (<int> % 3))",
            "<int_name> = checked(1, number=2)",
            "<int_name> = checked(other=<int>)",
            "<int_name> = (<int> if <test> else None) + 1",
            "<int_name> = (abs if <test> else 3)(<int>)",
            "<int_name> = (<int> if <test> else None).bit_length()",
            "i, j = (1, 2) if <test> else <int>",
            "<int_name> = PRIMES[0.5 if <test> else 1]",
            "with <int>:\n    pass",
            "raise <int>",
        ],
    },
    {"gauge": Variable(["Gauge(n)", "Gauge(2)"], "gauge.level")},
)
