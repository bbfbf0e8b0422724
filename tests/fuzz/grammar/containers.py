"""Lists, tuples, dicts, sets and deques, and what iterates over them."""

from fuzz.grammar.theme import Theme, Variable

LISTS = Theme(
    {
        "list_name": ["xs", "xs", "ys"],
        "plain_list": ["<list_name>"],
        "list": [
            "[<int>, <int>]",
            "[]",
            "<list>[<bounds>]",
            "<list>[<bounds>]",
            "<list>[::-1]",
            "<list>[<int>::-2]",
            "(<list>[:2] + <list>[-2:])",
            "[<int>] * (<int> % 3)",
            "[*<list>[:3], <int>]",
            "list(<iterable>)",
            "<list>.copy()",
            "(<list> if <test> else <list>)",
        ],
        "int": [
            "len(<list>)",
            "<list>[<int>]",
            "<list>[-1]",
            "sum(<list>) % 9",
            "<list>.count(<int>)",
            "xs.index(<int>)",
        ],
        "test": ["<list>", "<int> in <list>", "<list> <relation> <list>", "xs is ys"],
        "iterable": ["<list>[:3]"],
        "plain_value": ["<list>"],
        "fresh": ["(x + torch.tensor(xs + [0]).sum())"],
        "for_head": ["for <int_name> in xs:\n    if len(xs) > 5:\n        break"],
        "simple": ["<list_name> = <list>", "<list_name>.append(<int>)", "<list_change>", "<list_change>"],
        "list_change": [
            "<int_name> = <list_name>.pop()",
            "<int_name> = <list_name>.pop(<int>)",
            "<list_name>[<int>] = <int>",
            "<list_name>[-1] += <int>",
            "<list_name>.insert(<int>, <int>)",
            "<list_name>.extend(<iterable>)",
            "<list_name> += [<int>]",
            "<list_name>[<int>:<int>] = [<int>]",
            "del <list_name>[<int>]",
            "del <list_name>[:<int>]",
            "xs[0], xs[-1] = xs[-1], xs[0]",
            "<list_name>.remove(<int>)",
            "<list_name>.reverse()",
            "<list_name>.clear()",
        ],
    },
    {"xs": Variable(["[1, 2]", "[n, d, 0]", "list(range(n + 1))", "counts"]), "ys": Variable(["[]", "[d]"])},
)

NESTED_LISTS = Theme(
    {
        "int": ["len(rows)", "len(rows[-1])", "rows[<int> % len(rows)][0]", "len(records)"],
        "iterable": ["rows[-1][:3]"],
        "for_head": ["for row$ in rows[:3]:\n    <int_name> = len(row$)", "for i, (j, a) in records[:3]:"],
        "simple": [
            "rows.append([<int>])",
            "rows.append([<int>, <int>])",
            "rows[-1].append(<int>)",
            "rows[<int> % len(rows)][0] += 1",
            "rows[0] = [<int>]",
            "rows = [[<int>] * 2 for i in range(n + 1)]",
            "rows = copy.deepcopy(rows)",
            "records.append((<int>, (<int>, <vector>)))",
            "if records:\n    i, (j, a) = records.pop()",
            "bag.append(<vector>)",
            "bag.append(<int> if <test> else None)",
            "bag.append({'key': <int>})",
            "bag.append(Point(<int>, 1))",
            "rows.insert(<int>, [<int>])",
            "if len(rows) > 1:\n    <int_name> = len(rows.pop(0))",
            "rows = rows[:2] + [[<int>]]",
        ],
    },
    {"rows": Variable(["[[n]]", "[[0], [d, 1]]"]), "records": Variable(["[]"]), "bag": Variable(["[]"])},
)

TUPLES = Theme(
    {
        "plain_pair": ["pair"],
        "pair": ["(<int>, <int>)", "<pair>[::-1]", "divmod(<int>, 3)", "Pair(<int>, <int>)", "(*<pair>[1:], <int>)"],
        "int": ["<pair>[0]", "<pair>[<int>]", "max(*<pair>)", "len(some)", "Pair(*<pair>).second", "sum(some)"],
        "test": ["<pair> <relation> <pair>", "<int> in <pair>", "some"],
        "iterable": ["<pair>", "some"],
        "plain_value": ["<pair>"],
        "for_head": ["for i, j in (<pair>, <pair>):", "for i, (j, k) in enumerate([<pair>, <pair>]):"],
        "simple": [
            "pair = <pair>",
            "i, j = <pair>",
            "[k, (i, j)] = <int>, <pair>",
            "<int_name>, *rest$ = <iterable>\n<int_name> = len(rest$)",
            "*rest$, i, j = <iterable>",
            "i, *rest$, j = *<pair>, <int>, <int>\nk = rest$[0]",
            "i, j = <iterable>",
            "a, *_, b = <vector>, <vector>, <vector>",
            "some = <pair>",
            "some = (<int>,)",
            "some = some[:2] + (<int>,)",
            "some = ()",
        ],
    },
    {"pair": Variable(["(0, 1)", "(n, d)"]), "some": Variable(["()", "(n,)"])},
)

DICTS = Theme(
    {
        "key": ["'one'", "'two'", "'new'", "('one' if <test> else 'two')"],
        "plain_dict": ["table"],
        "dict": [
            "{'one': <int>, 'two': <int>}",
            "{**<dict>, <key>: <int>}",
            "dict(two=<int>, one=<int>)",
            "(<dict> | {<key>: <int>})",
            "<dict>.copy()",
            "{name: <int> for name, i in <dict>.items()}",
            "dict.fromkeys(('one', 'two'), <int>)",
            "dict(zip(('two', 'one'), (<int>, <int>)))",
        ],
        "int": [
            "<dict>[<key>]",
            "<dict>.get(<key>, <int>)",
            "len(<dict>)",
            "sum(<dict>.values())",
            "{0: <int>, 2: <int>}.get(<int>, 5)",
            "{0: 3, 1: d}[<int>]",
            "weigh(**<dict>)",
        ],
        "test": ["<key> in <dict>", "<dict> == <dict>", "<dict>", "<int> in <dict>.values()", "'new' in table.keys()"],
        "iterable": ["list(table.values())"],
        "plain_value": ["<dict>"],
        "for_head": ["for name$, <int_name> in list(table.items()):\n    table[name$] = <int>"],
        "simple": [
            "table = <dict>",
            "table[<key>] = <int>",
            "table[<key>] += <int>",
            "table.update(one=<int>)",
            "table |= {'two': <int>}",
            "del table[<key>]",
            "<int_name> = table.pop(<key>, 0)",
            "<int_name> = table.setdefault(<key>, <int>)",
            "_, <int_name> = table.popitem()",
            "tally$ = collections.defaultdict(int)\ntally$[<key>] += <int>\ntable = dict(tally$)",
            "order$ = collections.OrderedDict(table)\norder$.move_to_end(<key>)\ntable = dict(order$)",
        ],
    },
    {"table": Variable(["{'one': 1, 'two': n}", "{'one': d}"])},
)

SETS = Theme(
    {
        "plain_set": ["marks"],
        "set": [
            "{<int>, <int>}",
            "set(<iterable>)",
            "(<set> | <set>)",
            "(<set> & {0, 1, n})",
            "{i % 3 for i in <iterable>}",
        ],
        "int": ["len(<set>)", "len(<set> - {<int>})"],
        "test": [
            "<int> in <set>",
            "<int> not in marks",
            "<set> <= marks",
            "marks == <set>",
            "marks.isdisjoint([<int>])",
        ],
        "simple": [
            "marks.add(<int>)",
            "marks.add(<int>)",
            "marks.discard(<int>)",
            "marks.remove(<int>)",
            "marks = <set>",
        ],
    },
    {"marks": Variable(["set()", "{0, 2}", "{n}"], "(len(marks), 1 in marks)")},
)

QUEUES = Theme(
    {
        "int": ["len(queue)", "queue[0]", "queue[-1]", "bisect.bisect_left((0, 2, 2, 3), <int>)"],
        "test": ["queue", "<int> in queue", "heap"],
        "iterable": ["list(queue)[:3]"],
        "while_loop": [
            "turn$ = 0\nwhile queue and (turn$ := turn$ + 1) < 4:\n    <int_name> = queue.popleft()\n    <block:loop>"
        ],
        "simple": [
            "queue.append(<int>)",
            "queue.append(<int>)",
            "queue.appendleft(<int>)",
            "queue.extend(<iterable>)",
            "<int_name> = queue.pop()",
            "<int_name> = queue.popleft()",
            "heapq.heappush(heap, <int>)",
            "<int_name> = heapq.heappop(heap)",
            "bisect.insort(heap, <int>)",
        ],
    },
    {
        "queue": Variable(["collections.deque([n, 1])", "collections.deque([d], maxlen=2)"], "list(queue)"),
        "heap": Variable(["[0, n]"]),
    },
)

COMPREHENSIONS = Theme(
    {
        "mapped": [
            "<int> for i in <iterable>",
            "i + j for i in <iterable> if <test>",
            "i - k for i in (n, d) for k in <iterable>",
        ],
        "int": [
            "sum(<mapped>)",
            "max((<mapped>), default=0)",
            "len([<mapped>])",
            "next((<mapped>), -1)",
            "min(<iterable>)",
        ],
        "test": ["any(<test> for i in <iterable>)", "all(<test> for j in <iterable>)"],
        "iterable": ["[<mapped>]", "(<mapped>)"],
        "simple": [
            "made = [<mapped>]",
            "made = [k := <int> for i in <iterable>]",
            "made = sorted(<iterable>, key=lambda i: i % 2)",
            "made = sorted([<int>, <int>, <int>], key=abs, reverse=<either>)",
            "made.sort(key=lambda i: i // 2)",
            "<int_name> = max(<iterable>, key=lambda i: i % 2, default=<int>)",
        ],
        "either": ["False", "True"],
    },
    {"made": Variable(["[]", "[d, n, 1]"])},
)

ITERATORS = Theme(
    {
        "iterable": ["<adapted>"],
        "adapted": [
            "reversed(range(n))",
            "reversed([<int>, <int>])",
            "map(lambda i: <int>, <iterable>)",
            "map(operator.add, <iterable>, <iterable>)",
            "filter(lambda i: <test>, <iterable>)",
            "filter(None, <iterable>)",
            "itertools.chain(<iterable>, [<int>])",
            "itertools.islice(itertools.count(<int>), n)",
            "itertools.islice(itertools.cycle([d, 1]), 3)",
            "itertools.islice(<iterable>, 1, None, 2)",
            "itertools.repeat(<int>, n)",
            "itertools.accumulate(<iterable>)",
            "itertools.takewhile(lambda i: <test>, <iterable>)",
            "itertools.starmap(max, [(<int>, 1), (n, d)])",
            "Countdown(n)",
            "Squares(n)",
        ],
        "pairs": [
            "zip(<iterable>, <iterable>)",
            "zip(<iterable>, range(n), strict=True)",
            "enumerate(<iterable>)",
            "enumerate(<iterable>, <int>)",
            "itertools.pairwise(<iterable>)",
            "itertools.product(range(2), (n, d))",
            "itertools.combinations((n, d, <int>), 2)",
            "itertools.zip_longest(range(n), (d, 1), fillvalue=0)",
        ],
        "for_head": ["for i, j in <pairs>:", "for <int_name> in <adapted>:", "for <int_name> in cursor:"],
        "int": [
            "next(cursor, -1)",
            "next(cursor)",
            "functools.reduce(operator.sub, <iterable>, 0)",
            "math.prod(range(1, n))",
        ],
        "simple": ["<int_name> = next(cursor, <int>)", "cursor = iter(range(<int> % 4))"],
    },
    {"cursor": Variable(["iter(range(n))", "iter([d, 2, n])"], "next(cursor, None)")},
)
