"""Python's numbers, text, and variables that hold unlike things or nothing."""

from fuzz.grammar.theme import Theme, Variable

INTS = Theme(
    {
        "int": ["<bits>", "<int_builtin>", "<int_builtin>"],
        "bits": [
            "(<int> & <int>)",
            "(<int> | <int>)",
            "(<int> ^ <int>)",
            "(<int> % 5 << n)",
            "(<int> >> 1)",
            "(~<int>)",
            "(-<int>)",
            "(+<int>)",
            "(<int>).bit_length()",
        ],
        "int_builtin": [
            "abs(<int>)",
            "min(<int>, <int>)",
            "max(<int>, <int>)",
            "max(<int>, <int>, 1)",
            "divmod(<int>, <int>)[1]",
            "(<int> % 4) ** 2",
            "pow(<int>, n, 5)",
            "math.gcd(<int>, 6)",
            "math.lcm(<int> % 5, 2)",
            "math.factorial(<int> % 4)",
            "math.isqrt(abs(<int>))",
            "operator.sub(<int>, <int>)",
            "(flag + <int>)",
            "Color(<int> % 3).value",
            "PRIMES[<int>]",
            "ord('abc'[<int> % 3])",
            "len(range(<int>, <int>))",
            "range(1, n + 3)[<int>]",
        ],
        "test": ["flag", "flag", "(flag ^ bool(<test>))", "<int> in (0, 2)", "<int> not in range(n)", "flag is True"],
        "simple": [
            "flag = bool(<test>)",
            "flag = not flag",
            "flag &= <int> > 0",
            "<int_name> //= 2",
            "<int_name> %= 3",
            "<int_name> ^= <int>",
            "<int_name>: int = <int>",
            "import math as math$\n<int_name> = math$.floor(<int> / 2)",
            "from operator import neg as neg$\n<int_name> = neg$(<int>)",
            "pass",
        ],
    },
    {"flag": Variable(["False", "n > 1"])},
)

FLOATS = Theme(
    {
        "plain_float": ["z", "f", "f", "0.5"],
        "float": [
            "(<float> + <float>)",
            "(<float> - <int>)",
            "(<float> * 0.5)",
            "(<int> / 2)",
            "(<float> // 2)",
            "(<float> % 1.5)",
            "(2.0 ** (<int> % 4 - 2))",
            "abs(<float>)",
            "max(<float>, <float>)",
            "min(<float>, <int>)",
            "round(<float> * 0.5, 0)",
            "float(<int>)",
            "<vector>.sum().item()",
            "float(<vector>[<at>])",
            "(<float> if <test> else <float>)",
        ],
        "int": [
            "int(<float>)",
            "round(<float>)",
            "math.floor(<float>)",
            "math.ceil(<float>)",
            "math.trunc(<float> / <int>)",
            "int(math.sqrt(<float>))",
        ],
        "test": [
            "<float> <relation> <float>",
            "<float>",
            "math.isclose(<float>, 1.0)",
            "math.isfinite(<float>)",
            "float(<float>).is_integer()",
        ],
        "fresh": ["(<vector> + <float>)", "torch.full_like(x, <float>)"],
        "plain_value": ["<float>"],
        "simple": ["f = <float>", "f += <float>", "f /= 2"],
    },
    {"f": Variable(["0.25", "z", "0"])},
)

TEXT = Theme(
    {
        "plain_text": ["word", "'up'", "'down'"],
        "text": [
            "f'{(<int>)}'",
            "f'{i:>3} and {j!r}'",
            "f'{<int_name> / 2:.2f}'",
            "f'{k=}'",
            "f'{a.sum().abs():.1f}'",
            "'%d of %3s' % (<int>, <int>)",
            "'%05.1f%%' % (<int>,)",
            "'{} {last:+}'.format(<int>, last=<int>)",
            "str(<int>)",
            "repr((<int>, [<int>]))",
            "format(<int>, '02d')",
            "(<text> + ', ' + <text>)",
            "'-'.join([<text>, word])",
            "(<text> if <test> else <text>)",
            "word.upper()",
            "'%(first)d' % {'first': <int>}",
            "'{0.left}'.format(Point(<int>))",
            "(str(<int>) * 2)",
            "f'{i:{len(word)}}'",
            "word * 2",
        ],
        "test": ["word == 'up'", "word.startswith('d')", "'o' in word"],
        "int": ["len(word)"],
        "plain_value": ["<text>"],
        "simple": [
            "word = <plain_text>",
            "print(<text>)",
            "print(<text>, <int>, sep='|', end=';')",
            "print(<vector> + 0)",
        ],
        "exit": ["raise ValueError('own ' + <text>)"],
    },
    {"word": Variable(["'up'", "'down' if n else 'up'"])},
)

UNLIKE = Theme(
    {
        "unlike": ["None", "<int>", "<vector>", "(<int>, <int>)", "[<int>]", "'own'", "0.5", "True", "{'key': <int>}"],
        "int": ["(w if isinstance(w, int) else <int>)", "(0 if w is None else 1)", "(best or <int>)"],
        "vector": ["(w if torch.is_tensor(w) else <vector>)"],
        "test": ["w is None", "best is not None", "isinstance(w, (tuple, list))", "type(w) is int", "best == <int>"],
        "simple": [
            "w = <unlike>",
            "w = <unlike>",
            "w = <unlike> if <test> else <unlike>",
            "w = (<unlike>, <unlike>, <unlike>)[<int> % 3]",
            "w = <int> and <unlike>",
            "best = <int>",
            "best = None",
            "best = <int> if best is None else best + 1",
            "w, best = best, <int>",
        ],
    },
    {"w": Variable(["None", "0"]), "best": Variable(["None"])},
)

# `late` is never bound at the top, so reading it is an error on some paths.
UNBOUND = Theme(
    {
        "simple": [
            "late = <int>",
            "if <test>:\n    late = <int>\nif <test>:\n    <int_name> = late",
            "try:\n    <int_name> = late\nexcept NameError:\n    <simple>",
            "if <test>:\n    del <int_name>",
            "del i, (j, k)\ni, j, k = n, d, 0",
            "for late in <iterable>:\n    pass\n<int_name> = late",
        ]
    }
)
