"""Exceptions, context managers and `match`."""

from fuzz.grammar.theme import Theme, Variable

FAILURES = Theme(
    {
        "raise": [
            "raise ValueError('own $')",
            "raise Stop(<int>)",
            "raise KeyError",
            "raise Halt(f'own {i}') from None",
        ],
        "exit": ["<raise>"],
        "failure": [
            "if <test>:\n    <raise>",
            "if <test>:\n    <raise>",
            "assert <test>",
            "assert <test>, f'own {j}'",
            "<int_name> = 6 // <int>",
            "<int_name> = int(x[<int>])",
            "<int_name> = checked(<int>)",
            "<vector_name> = <vector> + x[<bounds>]",
        ],
        # Statements that fail on some calls, among others that show how far it came.
        "risky": ["<block>", "<failure>\n<block>", "<block>\n<failure>", "<simple>\n<failure>\n<simple>"],
    }
)

EXCEPTIONS = Theme(
    {
        "compound": ["<try>"],
        "try": [
            "try:\n    <risky>\n<handler>",
            "try:\n    <risky>\n<handler>",
            "try:\n    <risky>\nexcept ValueError:\n    <block>\n<handler>",
            "try:\n    <risky>\n<handler>\nelse:\n    <block>",
            "try:\n    <risky>\nfinally:\n    <block>",
            "try:\n    <risky>\nfinally:\n    <note>",
            "try:\n    <risky>\n<handler>\nelse:\n    <simple>\nfinally:\n    <simple>",
            "try:\n    <branch>\n    i, j = <int>, <int>\nexcept Exception:\n    <note>",
            """\
stage$ = 0
if <test>:
    stage$ = <int>
try:
    <failure>
    stage$ = <int>
    <risky>
except Exception:
    print(stage$)""",
        ],
        "handler": [
            "except Exception:\n    <block>",
            "except Exception:\n    <note>",
            "except <caught>:\n    <block>",
            "except:\n    <simple>\n    if <test>:\n        raise",
            "except Stop as error$:\n    <int_name> = error$.args[0]",
            "except Halt as error$:\n    print(error$)",
            "except <caught> as error$:\n    <simple>\n    raise Stop(<int>) from error$",
        ],
        "caught": ["ValueError", "LookupError", "(ZeroDivisionError, Stop)", "(AssertionError, RuntimeError)"],
    },
    needs=(FAILURES,),
)

MANAGERS = Theme(
    {
        "manager": [
            "Announce($)",
            "Announce($) as <int_name>",
            "Swallow(Exception)",
            "Swallow(ValueError)",
            "contextlib.suppress(ZeroDivisionError, Stop)",
            "contextlib.nullcontext(<int>) as <int_name>",
            "bracket(<int>) as <int_name>",
            "torch.no_grad()",
        ],
        "compound": [
            "with <manager>:\n    <risky>",
            "with <manager>:\n    <block>",
            "with <manager>, <manager>:\n    <risky>",
        ],
    },
    needs=(FAILURES,),
)

MATCH = Theme(
    {
        "compound": [
            "match <int>:\n    <int_case>\n    <int_case>",
            "match <int>:\n    <int_case>\n    case _:\n        <block>",
            "match <subject>:\n    <structure_case>\n    <structure_case>\n    case _:\n        <simple>",
            """\
limit$ = 0
if <test>:
    limit$ = <int>
match <int>:
    case <int_name> if <int> > limit$:
        <block>
    <int_case>""",
            """\
match {'one': <int>, 'two': <int>}:
    case {'one': 0 | 1, **others$}:
        <int_name> = others$['two']
    case {'two': i}:
        <block>""",
            "match thing:\n    <structure_case>\n    <structure_case>",
        ],
        "int_case": [
            "case <constant>:\n    <block>",
            "case 0 | 2 | -1:\n    <block>",
            "case 1 | 3 as <int_name>:\n    <block>",
            "case <int_name> if <test>:\n    <block>",
            "case _ if <int_name> > 1:\n    <block>",
        ],
        "subject": [
            "(<int>, <int>)",
            "[<int>, <int>, <int>]",
            "list(<iterable>)",
            "{'one': <int>, 'two': <int>}",
            "Point(<int>, <int>)",
            "<int>",
            "None",
            "(<subject> if <test> else None)",
        ],
        "structure_case": ["case <pattern>:\n    <block>", "case <pattern> if <test>:\n    <block>"],
        "pattern": [
            "None",
            "[]",
            "[i, j]",
            "(0, i) | (i, 1)",
            "[i, *_]",
            "[*_, i, 2]",
            "{'one': i}",
            "{'two': 1, **others$}",
            "Point(i, 0)",
            "Point(right=j)",
            "int(k)",
            "int() | list()",
        ],
        "simple": ["thing = <subject>", "<int_name> = <int>"],
    },
    {"thing": Variable(["None", "(n, d)"])},
)
