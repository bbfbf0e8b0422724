"""What a program takes from outside and tells it: options, constants, messages, modes, and calls of plain Python."""

from fuzz.grammar.theme import Theme

# `options` is a dict of an int and a vector, `origin` a `Point`, and `mode` a string that changes once.
ARGUMENTS = Theme(
    {
        "plain_int": ["options['steps']", "origin.left"],
        "int": [
            "options.get('missing', <int>)",
            "len(options)",
            "origin.norm()",
            "len(mode)",
            "counts[0]",
            "sum(counts)",
        ],
        "vector": ["options['start']", "batch[-1]"],
        "test": ["mode == 'up'", "'steps' in options", "len(batch) > 1"],
        "iterable": ["counts[:3]"],
        "simple": ["options['steps'] = <int>", "origin.left += <int>", "counts.append(<int>)", "batch[0] = <vector>"],
    }
)

CONSTANTS = Theme(
    {
        "int": [
            "SETTINGS.depth",
            "SETTINGS.sizes[<int> % 2]",
            "SETTINGS.names.get(<int>, 0)",
            "len(vars(SETTINGS))",
            "int(np.arange(4).sum())",
            "(<int> + int(np.int64(2)))",
            "(Rank.HIGH - <int>)",
            "len(re.findall('a', 'banana'))",
            "cached_square(3)",
            "globals()['PRIMES'][0]",
            "len([color for color in Color if color.value < <int>])",
        ],
        "test": [
            "<int> in SETTINGS.allowed",
            "<int> in frozenset((1, 2))",
            "Color(<int> % 3) is Color.RED",
            "callable(SETTINGS)",
            "x.dtype == torch.float64",
            "x.shape == (3,)",
            "x.ndim == 1 and not x.requires_grad",
            "x is not None",
        ],
        "iterable": ["PRIMES[:2]", "sorted({2, 1})", "{2, 1}", "reversed(SETTINGS.names)", "SETTINGS.sizes"],
        "fresh": ["(<vector> * SETTINGS.scale)"],
    }
)

# Capture needs the very number here. It branches on a few candidates, or else takes the example's.
PINNING = Theme(
    {
        "few": ["(1 if <test> else 0)", "<int> % 2", "int(bool(<test>))", "min(n, 1)"],
        "fresh": ["torch.stack([<vector>, x], <few>).flatten()[: len(x)]", "m.sum(<few>)"],
        "int": [
            "len((<int>,) * (<few>))",
            "len((1, 'a', None)[<few>:])",
            "len({<few>: 1, 0: 2})",
            "len([*x.shape, *x])",
        ],
        "iterable": ["(<int>, 1)[:<few>]"],
        "opening": ["for place$ in range(2):\n    <int_name> += len(('a', (1, d))[place$])\n    b = b + m.sum(place$)"],
    }
)

EFFECTS = Theme(
    {
        "simple": [
            "LOG.warning('own %d', <int>)",
            "LOG.debug('unseen %d', <int>)",
            "LOG.error(f'own {i} of {a.sum() + 0}')",
            "warnings.warn(f'own {j}')",
            "report(<int>, <vector>)",
            "token$ = DEPTH.set(<int>)\n<int_name> = DEPTH.get()\nDEPTH.reset(token$)",
            "torch._check(bool(<test>))",
        ],
        "test": ["LOG.isEnabledFor(30)", "torch.is_grad_enabled()"],
        "fresh": ["HOOKED(<vector>)"],
        "compound": ["with torch.enable_grad():\n    <block>"],
    }
)

GRADIENTS = Theme(
    {
        "fresh": [
            "Reverse.apply(<vector>)",
            "torch.utils.checkpoint.checkpoint(torch.abs, <vector>, use_reentrant=False)",
        ],
        "simple": [
            """\
with torch.enable_grad():
    leaf$ = out$ = <fresh>.requires_grad_()
    for _ in <plain_iterable>:
        out$ = Reverse.apply(out$) if <test> else out$ * 2
    (<vector_name>,) = torch.autograd.grad((out$ * x).sum(), leaf$)"""
        ],
    }
)
