"""Tensors: arithmetic, views, writes, lists of them, and the state of a module.

A write takes a fresh right side, since eager leaves an overlap undefined.
"""

from fuzz.grammar.theme import Theme, Variable

ARITHMETIC = Theme(
    {
        "plain_vector": ["y"],
        "fresh": [
            "<vector>.abs()",
            "<vector>.clone()",
            "<vector>.flip(0)",
            "<vector>.cumsum(0)",
            "<vector>.clamp(-2, 2)",
            "(<vector> * <vector>.sign())",
            "(<vector> - <scalar>)",
            "(<vector> * 1 + 0)",
            "(<vector> / 1 - 0)",
            "(<vector>.round() % 3) ** 2",
            "<vector>.floor().long().double()",
            "torch.where(~(<vector> > 0), <vector>, <vector>)",
            "torch.maximum(<vector>, <vector>)",
            "torch.zeros_like(x)",
            "torch.arange(len(x), dtype=x.dtype)",
            "torch.cat([<vector>[1:], <vector>[:1]])",
            "<vector>.sort().values",
            "torch.cat([-(-<vector>)])",
            "torch.full((len(x),), <int>).double()",
            "torch.tensor([<int> for i in range(len(x))], dtype=x.dtype)",
        ],
        "scalar": [
            "<vector>.sum()",
            "<vector>.max()",
            "<vector>.min()",
            "<vector>[<at>]",
            "<vector>[<vector> > 0].sum()",
        ],
        "int": ["int(<scalar>)", "int((<vector> > 0).sum())", "<vector>.shape[0]", "len(<vector>[<bounds>])"],
        "test": ["(<vector> > <vector>).any()", "(<vector> != 0).all()", "torch.equal(<vector>, <vector>)", "<scalar>"],
        "for_head": ["for item$ in <vector>:\n    <vector_name> = <vector> - item$"],
        "iterable": ["<vector>.long().tolist()"],
        "simple": ["<vector_name> = <fresh>"],
    }
)

WRITES = Theme(
    {
        "plain_vector": ["<vector_name>", "<vector_name>", "c", "y"],
        "vector": [
            "<plain_vector>[None][0]",
            "<plain_vector>.view(-1)",
            "<plain_vector>.detach()",
            "<plain_vector>[:]",
        ],
        "part": ["s", "s", "<plain_vector>[<bounds>]", "<plain_vector>[<bounds>][<bounds>]", "s[<bounds>]"],
        "int": ["len(s)", "int(s.sum())"],
        "simple": ["<write>", "<write>", "<write>", "<share>", "<share>"],
        # What one trip writes, the next may read through a name that nothing reads after the loop.
        "compound": [
            "<loop>",
            "<branch>",
            """\
first$ = <fresh>
second$ = first$ if <test> else <plain_vector>
<for_head>
    trace = (trace * 3 + int(second$.sum())) % 1009
    first$ += <int>
    <block:loop>""",
        ],
        "write": [
            "<vector_name> += <fresh>",
            "c *= 0.5",
            "s -= 1",
            "<vector>[<at>] = <int>",
            "<vector>[<at>] += 1",
            "<part>[<at>] = <int>",
            "<part>.add_(1)",
            "<vector>[::2][1:] = <int>",
            "<vector>[1:] += <fresh>[:-1]",
            "<vector>.neg_()",
            "<vector>.copy_(<fresh>)",
            "<vector>.clamp_(-1, 1)",
            "<vector>[<vector> > 1] = 0",
            "<vector>[torch.tensor([-1])] += 1",
            "torch.add(<fresh>, 1, out=c)",
            "scale_tail(<vector>, <int> % 3)",
        ],
        "share": ["c = <plain_vector>", "<vector_name> = <plain_vector>", "s = <part>", "a, b, c = b, c, a"],
    },
    {"c": Variable(["x * 3", "y"]), "s": Variable(["y * 0.5", "x[1:]"])},
)

MATRICES = Theme(
    {
        "plain_matrix": ["p", "q", "p", "m"],
        "matrix": ["<matrix>.t()", "(<matrix> * 0.5 + <vector>)", "<matrix>.contiguous()", "<matrix>.permute(1, 0)[:]"],
        "vector": [
            "<matrix>[<at>]",
            "<matrix>[:, <at>]",
            "<matrix>.diagonal()",
            "<matrix>.reshape(-1)[: len(x)]",
            "<matrix>[..., None, 0].squeeze(1)",
            "<matrix>.unbind(1)[0]",
        ],
        "fresh": ["<matrix>.sum(0)", "<matrix>.sum(1)", "(<matrix>.sign() @ <vector>)", "x.expand(2, -1).sum(0)"],
        "test": ["<matrix>.max() > 3", "<matrix>[<at>, <at>] > 0"],
        "for_head": ["for <vector_name> in <matrix>:"],
        "simple": [
            "p = <matrix>",
            "q = <matrix>",
            "s = <matrix>.reshape(-1)",
            "<vector_name> = <matrix>[<at>]",
            "<matrix>[<at>] = <fresh>",
            "<matrix>[<bounds>, <at>] -= 2",
            "<matrix>[::2][<at>, 1:].mul_(2)",
            "<matrix>.reshape(-1)[<at>] += 1",
            "<matrix>.diagonal().zero_()",
            "p += <fresh>",
        ],
    },
    {"p": Variable(["m * 1", "m"]), "q": Variable(["m.t() + 1", "m - 1"])},
    needs=(WRITES,),
)

TENSOR_LISTS = Theme(
    {
        "vectors": ["u", "u", "v"],
        "vector": ["<vectors>[-1]", "<vectors>[0]", "<vectors>[<int>]"],
        "fresh": ["torch.stack(<vectors>).sum(0)", "sum(<vectors>, x * 0)", "torch.cat(<vectors>)[-len(x) :]"],
        "int": ["len(<vectors>)"],
        "for_head": ["for <vector_name> in <vectors>[:3]:", "for i, a in enumerate(<vectors>[-2:]):"],
        "simple": [
            "<vectors>.append(<vector>)",
            "<vectors>.append(<fresh>)",
            "<vector_name> = <vectors>.pop()",
            "<vectors>[-1] = <vector>",
            "<vectors>.insert(<int>, <fresh>)",
            "<vectors>[<int> % 2 - 1].add_(1)",
            "<vector_name> += 1",
            "u = u[-2:]",
            "v = u[:2] + v[:1]",
            "v = [<vector> for a in u[:3]]",
        ],
        "opening": ["kept$ = ()\nfor _ in range(n):\n    kept$ += (<vector>,)\nu = [*kept$, x]"],
    },
    {"u": Variable(["[x * 3]", "[x, x + 1]", "batch"]), "v": Variable(["[x - 1]", "[]"])},
)

NO_AXES = Theme(
    {
        "point": ["g", "g", "h", "<vector>.sum()", "<vector>[<at>]", "<points>[-1]", "<points>[0]", "(g + h)"],
        "points": ["gs", "gs", "hs"],
        "int": ["int(<point>)", "len(<points>)"],
        "test": ["<point> > 0", "<point> < <point>"],
        "fresh": ["(<vector> + <point>)", "(x + sum(<points>))", "(x * 0 + torch.stack(<points>).max())"],
        "for_head": ["for g in <points>[:3]:", "for h in <vector>:"],
        "simple": [
            "g = <point>",
            "h = <point>",
            "g += <int>",
            "h -= <point> * 1",
            "<point>.zero_()",
            "<points>.append(<point>)",
            "<points>[-1] += 1",
            "<points>[0] = <point>",
            "g = <points>.pop()",
            "gs = [h * 2 for h in <vector>]",
            "hs = gs[:2]",
        ],
    },
    {
        "g": Variable(["x.sum()", "x[0]"]),
        "h": Variable(["x.max()", "x[-1] * 2"]),
        "gs": Variable(["[x.min()]", "list(x)"]),
        "hs": Variable(["[x[0] + 1]", "[]"]),
    },
)

STATE = Theme(
    {
        "plain_int": ["self.count"],
        "int": ["len(self.history)", "self.table['hits']", "LEVEL", "int(self.total[0])", "self.tick()"],
        "vector": [
            "(x if self.last is None else self.last)",
            "self.layers[<int> % 2](<vector>)",
            "self.both(<vector>)",
        ],
        "test": ["self.last is None", "self.history", "self.training"],
        "simple": [
            "self.count += 1",
            "self.count = <int> % 5",
            "self.count = <int> % 5",
            "self.total += <vector>.sum()",
            "self.total[<int> % 2] = <int>",
            "self.total = self.total * 0.5",
            "self.last = <vector>",
            "self.last = None",
            "self.history.append(<int>)",
            "self.history = self.history[-2:]",
            "self.table['hits'] += 1",
            "self.last = <fresh>\nfor _ in <plain_iterable>:\n    self.last += 1\n    <int_name> = 6 // <int>",
            "self.last = <fresh>\nscale_tail(self.last, n)\n<int_name> = checked(<int>)",
            "set_level(<int> % 5)",
            "self.count += 1\nif <test>:\n    <int_name> = 6 // <int>\n    self.count = 0\nelse:\n    self.count = 2",
        ],
        "for_head": ["for layer$ in self.layers:\n    <vector_name> = layer$(<vector>)"],
    }
)
