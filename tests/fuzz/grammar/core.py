"""What every program may use: ints, tests, vectors, branches, loops and exits.

The arguments are `x` and `y`, vectors of one size; `m`, a square matrix of that size; `n`, an int from 0 to 4; `d`, a
small int of either sign; `z`, a float; the lists `counts` and `batch`; and those of `surroundings.ARGUMENTS`.
None of them is ever bound again.

Floats are small multiples of a power of two, so arithmetic is exact and both sides take the same branches. Each loop
has a bound that its body cannot touch, so programs end.
"""

from fuzz.grammar.theme import Theme, Variable

EXPRESSIONS = {
    "int_name": ["i", "j", "k"],
    "plain_int": ["n", "d", "<int_name>", "<int_name>", "<int_name>", "<constant>"],
    "constant": ["1", "0", "2", "3", "-1"],
    "int": [
        "(<int> + <int>)",
        "(<int> - <int>)",
        "(<int> + 1)",
        "(<int> * <int> % 7)",
        "(<int> // 2)",
        "(<int> % 3)",
        "(6 // <int>)",
        "(<int> if <test> else <int>)",
        "(<int> or <int>)",
        "(<int> and <int>)",
        "int(<vector>.sum())",
        "int(<vector>[<at>])",
        "len(<vector>)",
        "int(x[:n].max())",  # It fails just when a loop over `n` does not run, so it must stay inside that loop.
    ],
    "at": ["0", "-1", "1", "<int> % len(x)", "<int> % len(x)", "<int>"],
    "bounds": ["1:", ":2", "::2", "<int>:", ":<int>", "<int>:<int>"],
    "plain_test": ["d > 0", "n % 2", "x[0] > 0", "<int_name> > <plain_int>", "<int_name> % 2", "<vector>.sum() > 0"],
    "test": [
        "<int> <relation> <int>",
        "<int> <relation> <int> <relation> <int>",
        "<vector>[<at>] <relation> <int>",
        "<vector>.max() > <vector>.sum()",
        "(<test> and <test>)",
        "(<test> or <test>)",
        "(not <test>)",
        "(<int_name> := <int>) > 1",
    ],
    "relation": ["<", "<=", ">", ">=", "==", "!="],
    "vector_name": ["a", "b"],
    "plain_vector": ["x", "<vector_name>", "<vector_name>"],
    "vector": ["<fresh>", "<plain_vector>", "(<vector> if <test> else <vector>)"],
    # A vector that shares memory with no other.
    "fresh": [
        "(<vector> + 1)",
        "(x + 6 // n)",
        "(<vector> - <vector>)",
        "(<vector> * 0.5)",
        "(<vector> + <int>)",
        "(-<vector>)",
    ],
    "plain_value": ["<int>", "<int>", "<vector>", "<variable>"],
    "value": ["<plain_value>", "None", "(<value>, <value>)", "[<value>]"],
    # An iterable of ints, of which no loop's body can make more without end.
    "plain_iterable": ["range(n)", "range(n)", "range(3)", "range(len(x))"],
    "iterable": [
        "range(<int> % 4)",
        "range(d, n)",
        "range(<int> % 3, 5, 2)",
        "range(n, <int> % 2 - 1, -2)",
        "range(n, 0, -1)",
        "(<int>, <int>)",
    ],
}

STATEMENTS = {
    "simple": [
        "<int_name> = <int>",
        "<int_name> = <int>",
        "<int_name> = <constant>",
        "<int_name> += <int>",
        "<vector_name> = <vector>",
        "<vector_name> = <fresh>",
        "<int_name> = <int_name> = <int>",
        "<swap>",
        "<note>",
        "<note>",
    ],
    "swap": ["i, j = j, i", "a, b = b, a", "i, j, k = j, k, i"],
    # These show what a variable holds here, without keeping it alive to the end.
    "note": ["trace = (trace * 3 + <int>) % 1009", "trace = (trace * 5 + <int_name>) % 1009", "print($, <int>)"],
    # One later int reads `spare`, and nothing else keeps it alive.
    "set_aside": ["spare = <int>\nif <test>:\n    spare = <int>", "spare = 0\nfor spare in <iterable>:\n    pass"],
    "overwrite": ["spare = <int>"],
    "jump": ["if <test>:\n    <exit>", "if <test>:\n    <simple>\n    <exit>"],
    "compound": ["<branch>", "<branch>", "<loop>", "<loop>", "<loop>"],
    "branch": [
        "if <test>:\n    <block>",
        "if <test>:\n    <block>\nelse:\n    <block>",
        "if <test>:\n    <block>\nelif <test>:\n    <block>\nelse:\n    <block>",
        "same$ = <test>\nif same$:\n    <block>\nif same$:\n    <simple>\nif not same$:\n    <simple>",
    ],
    "loop": ["<ending_loop>", "<ending_loop>", "<ending_loop>\nelse:\n    <block>", "<endless_loop>"],
    "ending_loop": ["<for_head>\n    <block:loop>", "<for_head>\n    <block:loop>", "<while_loop>"],
    "for_head": ["for _ in <iterable>:", "for <int_name> in <iterable>:", "for <int_name> in <iterable>:"],
    "while_loop": [
        "turn$ = 0\nwhile turn$ < <trips>:\n    turn$ += 1\n    <block:loop>",
        "turn$ = 0\nwhile (turn$ := turn$ + 1) < 4 and <test>:\n    <block:loop>",
        "rest$ = x.abs().sum()\nwhile rest$ > 1:\n    rest$ = rest$ // 3\n    <block:loop>",
    ],
    "endless_loop": [
        "turn$ = 0\nwhile True:\n    turn$ += 1\n    if turn$ > <trips>:\n        break\n    <block:loop>",
        "turn$ = 0\nwhile 1:\n    <block:unbounded>\n    turn$ += 1\n    if turn$ >= <trips>:\n        break",
        "rest$ = x\nwhile True:\n    rest$ = rest$ / 2\n    if rest$.abs().sum() < 1:\n        break\n    <block:loop>",
    ],
    "trips": ["n", "n", "3", "len(x)", "<int> % 4"],
}

CORE = Theme(
    EXPRESSIONS | STATEMENTS,
    {
        "i": Variable(["0", "n"]),
        "j": Variable(["1", "d"]),
        "k": Variable(["2", "n + 1"]),
        "a": Variable(["x + 1", "x * 2", "x"]),
        "b": Variable(["x - 1", "-x"]),
        "trace": Variable(["0"]),
    },
)

# A block is in one kind of function, and in one kind of loop or none. These add the statements that are legal there.
FUNCTIONS = {
    "main": Theme({"exit": ["return <value>", "return <variable>, <variable>", "return", "raise ValueError('own $')"]}),
    "int_function": Theme({"exit": ["return <int>"]}),
    "vector_function": Theme({"exit": ["return <vector>"]}),
    "generator": Theme({"exit": ["return"], "simple": ["yield <int>", "yield <int>", "yield from <iterable>"]}),
}
LOOPS = {
    "loop": Theme({"exit": ["break", "continue"]}),
    "unbounded": Theme({"exit": ["break"]}),  # Before the test that ends the loop, which `continue` would skip.
}
