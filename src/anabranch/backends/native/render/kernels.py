"""The C of procedures, on the vectors of wide.h and the searches of search.h."""

from __future__ import annotations

from dataclasses import dataclass

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Expr, Var, affine, expressions
from anabranch.backends.native.render import arithmetic
from anabranch.backends.native.render.common import Renderer, braced
from anabranch.backends.native.render.types import NAMES
from anabranch.backends.native.target import Target
from anabranch.ir import DType

_INLINE_PRODUCT = 60  # It takes as long to compile as this many lines.
_SPECULATIVE_UNROLL = 4  # The watch looks at two elements at a time, which is free only if that is unrolled.


@dataclass
class Definition:
    """The C of a procedure."""

    head: str
    body: list[str]
    helper: list[str]  # A function that only this one uses.
    needs: set[str]  # The parts of the runtime.
    weight: int  # What it takes to compile, in lines.

    def lines(self, is_static: bool) -> list[str]:
        return [*self.helper, *braced("static " * is_static + self.head, self.body), ""]


class KernelRenderer(Renderer):
    def __init__(self, target: Target) -> None:
        super().__init__(set())
        self.target = target
        self.declarations: dict[str, None] = {}  # Of counters and rows, which outlive a loop.
        self.watch: str | None = None  # While a search is speculative.

    def procedure(self, procedure: loops.Procedure) -> Definition:
        results = [(f"r{place}", fn, value) for place, (fn, value) in enumerate(procedure.results)]
        parameters = [*map(self.declaration, procedure.parameters), *(f"{NAMES[x.dtype]} *{r}" for r, _, x in results)]
        body = self.block(procedure.body)
        body[:0], helper, guard = self.declarations, [], []
        if procedure.extents:
            nothing = (f"*{r} = {self.expr(expressions.identity(fn, x.dtype))}; " for r, fn, x in results)
            is_empty = " || ".join(f"{self.size(extent)} <= 0" for extent in procedure.extents)
            guard = [f"if ({is_empty}) {{ {''.join(nothing)}return; }}"]
        if procedure.split:
            helper, body = self.piece(procedure, body), self.sharing(procedure, procedure.split)
        else:
            body += [f"*{r} = {self.expr(value)};" for r, _, value in results]
        head = f"void {procedure.name}({', '.join(parameters) or 'void'})"
        weight = len(helper + body) + _INLINE_PRODUCT * sum(isinstance(each, loops.Call) for each in procedure.body)
        return Definition(head, [*guard, *body], helper, self.needs, weight + 2)

    def piece(self, procedure: loops.Procedure, body: list[str]) -> list[str]:
        """The function that a thread runs for its piece."""
        unpacking = [f"{self.declaration(x)} = a[{at}].{self.member(x)};" for at, x in enumerate(procedure.parameters)]
        results = [f"partial[{at}].{self.member(x)} = {self.expr(x)};" for at, (_, x) in enumerate(procedure.results)]
        head = f"static void {procedure.name}_part(const ab_word *a, i64 low, i64 high, ab_word *partial)"
        return braced(head, [*unpacking, *body, *results])

    def sharing(self, procedure: loops.Procedure, split: loops.Split) -> list[str]:
        """Hand out the pieces, and fold their results in order."""
        words = ", ".join(f"{{.{self.member(x)} = {x.name}}}" for x in procedure.parameters)
        count = len(procedure.results)
        work = f"{self.size(split.extent)}, {split.grain}, {self.expr(split.nanoseconds)}"
        lines = [f"ab_word a[] = {{{words or '{0}'}}}, partial[AB_MAX_CHUNKS * {count} + 1];"]
        lines.append(f"{'int chunks = ' * bool(count)}ab_split({procedure.name}_part, a, {work}, partial, {count});")
        for at, (fn, x) in enumerate(procedure.results):
            operands = [f"partial[c * {count} + {at}].{self.member(x)}", f"*r{at}"]
            step = arithmetic.scalar(loops.COMBINATIONS[fn], x.dtype, x.dtype, operands)
            lines += [f"*r{at} = partial[{at}].{self.member(x)};", f"for (int c = 1; c < chunks; c++) *r{at} = {step};"]
        return lines

    def block(self, block: Block) -> list[str]:
        return [line for statement in block for line in self.statement(statement)]

    def statement(self, statement: loops.Statement) -> list[str]:
        match statement:
            case loops.Let(variable, value, lanes):
                return self.let(variable, value, self.expr(lanes or loops.LANES))
            case loops.Store(buffer, address, value, lanes=None):
                return [f"{buffer.name}[{self.size(address)}] = {self.expr(value)};"]
            case loops.Store():
                return [self.store(statement)]
            case loops.For():
                return self.loop(statement)
            case loops.If(_, then, otherwise):
                return self.branch(statement, self.block(then), self.block(otherwise))
            case loops.Reduce():
                return self.reduction(statement)
            case loops.Fold():
                return self.fold(statement)
            case loops.CopyRow(row, length, buffer, address, is_store, stride, lanes):
                self.declarations[f"{self.declaration(row)}[{length + -length % self.target.lanes}];"] = None
                arguments = [row.name, self.pointer(buffer, address), *map(self.operand, (stride, lanes, length))]
                return [f"v_{'store' if is_store else 'load'}_columns({', '.join(arguments)});"]
            case loops.SetElement(row, index, value):
                return [f"{row.name}[{self.size(index)}] = {self.expr(value)};"]
            case loops.Assign([(Var() as variable, operand)]):
                return [f"{variable.name} = {self.operand(operand)};"]
            case loops.Assume(condition):
                return [f"if (!{self.atom(condition)}) __builtin_unreachable();"]
            case loops.Call(routine, operands):
                return [f"{self.call(routine, map(self.operand, operands))};"]
        raise TypeError(f"a procedure cannot hold a {type(statement).__name__}")

    def loop(self, loop: loops.For) -> list[str]:
        counter, unroll = loop.counter.name, _SPECULATIVE_UNROLL if self.watch else loop.plan.unroll
        self.declarations[f"i64 {counter};"] = None
        if loops.LANES in affine.atoms(loop.step):
            self.needs.add("vectors")
        start = "" if loop.start is None else f"{counter} = {self.size(loop.start)}"
        test = f"{self.size(loop.counter.size + loop.reach)} < {self.size(loop.stop)}"
        pragma = f'_Pragma("GCC unroll {unroll}") ' * (unroll > 1)
        return braced(f"{pragma}for ({start}; {test}; {counter} += {self.size(loop.step)})", self.block(loop.body))

    def expr(self, expr: Expr) -> str:
        if expr.kind == "var" or not (expr.is_vector or expr.kind in ("across", "lanes_for")):
            return super().expr(expr)
        text = self.on_vectors(expr)
        assert text is not None, "only the whole value of a variable can go lane by lane"
        return text

    def on_vectors(self, expr: Expr) -> str | None:
        operands = [*map(self.atom, expr.operands)]
        match expr.kind:
            case "splat":
                return f"v_splat_{NAMES[expr.dtype]}({operands[0]})"
            case "ramp" if expr.dtype is DType.int64:
                return f"v_steps({operands[0]})"
            case "ramp":
                return f"ab_lane_numbers_f32() * {operands[0]}"
            case "lanes_for":
                return f"v_count({operands[0]})"
            case "first_lanes":
                return f"v_first({operands[0]})"
            case "element":
                return f"{operands[0]}[{self.size(expr.address)}]"
            case "across":
                return arithmetic.across(expr.detail, expr.dtype, operands[0])
        return arithmetic.vector(expr.kind, expr.dtype, expr.operands[-1].dtype, operands)

    def let(self, variable: Var, value: Expr, lanes: str) -> list[str]:
        if value.kind in ("load_lanes", "gather"):
            text: str | None = self.load(value, lanes)
        else:
            text = self.on_vectors(value) if value.is_vector and value.kind != "var" else self.expr(value)
        if text is not None:
            return [f"{self.declaration(variable)} = {text};"]
        dtype = value.operands[-1].dtype
        copies = ", ".join(f"x{place} = {self.expr(x)}" for place, x in enumerate(value.operands))
        given, made = (NAMES[arithmetic.lane_type(each)] for each in (dtype, value.dtype))
        operands = [f"V_LANE({given}, x{place}, lane)" for place in range(len(value.operands))]
        one = arithmetic.scalar(value.kind, value.dtype, dtype, operands)
        each = f"V_LANE({made}, {variable.name}, lane) = ({NAMES[value.dtype]})({one});"
        by_lane = [f"v_{NAMES[dtype]} {copies};", f"for (int lane = 0; lane < {lanes}; lane++) {each}"]
        return [f"{self.declaration(variable)} = {{0}};", *braced("", by_lane)]

    def load(self, load: Expr, lanes: str) -> str:
        name, first, (operand,) = NAMES[load.detail.storage], self.pointer(load.detail, load.address), load.operands
        if load.kind == "gather":
            return f"v_gather_{name}({first}, {self.expr(operand)}, {lanes})"
        if (stride := expressions.as_size(operand)) == 1:
            return f"v_load_{name}({first}, {lanes})"
        far = f"v_stretched_{name}" if loops.is_flag(stride) else f"v_strided_{name}"
        return f"{'v_load_close' if loops.is_close(stride, load.dtype) else far}({first}, {self.size(stride)}, {lanes})"

    def store(self, store: loops.Store) -> str:
        name, first = self.declared(store.buffer)[0], self.pointer(store.buffer, store.address)
        rest = f"{self.expr(store.value)}, {self.operand(store.lanes)}"
        if store.stride == 1:
            return f"v_store_{name}({first}, {rest});"
        spread = "v_store_close" if loops.is_close(store.stride, store.value.dtype) else f"v_spread_{name}"
        return f"{spread}({first}, {self.size(store.stride)}, {rest});"

    def start(self, variable: Var, fn: str) -> str:
        nothing = self.expr(expressions.identity(fn, variable.dtype))
        return f"v_splat_{NAMES[variable.dtype]}({nothing})" if variable.is_vector else nothing

    def reduction(self, reduction: loops.Reduce) -> list[str]:
        starts = {total: self.start(total, fn) for fn, total, _ in reduction.accumulators}
        starts |= {place: self.start(place, "sum") for _, _, place in reduction.accumulators if place}
        lines = [f"{self.declaration(variable)} = {start};" for variable, start in starts.items()]
        searches = [total.name for _, total, place in reduction.accumulators if place and _has_search_steps(total)]
        body = [*(f"v_open {name}_open = V_ALL_OPEN;" for name in searches), *self.block(reduction.body)]
        body += [f"{name} = v_end_search({name}, {name}_open);" for name in searches]
        if not (searches and reduction.is_speculative):
            return lines + body
        self.watch = watch = f"{searches[0]}_watch"
        lines += [f"v_watch {watch} = {{V_ALL_OPEN}};", *self.block(reduction.body)]
        self.watch, again = None, [f"{variable.name} = {start};" for variable, start in starts.items()]
        return lines + braced(f"if (v_is_alarmed({watch}))", again + body)

    def fold(self, fold: loops.Fold) -> list[str]:
        total, place, value = fold.total, fold.place, fold.value
        if fold.fn == "add_square":
            return [f"{total.name} = ab_fma_f32({self.expr(value)}, {self.expr(value)}, {total.name});"]
        step = f"{total.name} = {self.expr(loops.operation(loops.COMBINATIONS[fold.fn], value, total))};"
        if place is None:
            return [step]
        if _has_search_steps(total):
            self.needs.add("search")
            state = self.watch or f"{total.name}_open"
            given = f"&{total.name}, &{place.name}, &{state}, {self.expr(value)}, {self.size(fold.at)}"
            if self.watch:
                return [f"v_speculate_{fold.fn}({given}, {self.operand(fold.lanes)});"]
            return [f"v_search_{fold.fn}({given});"]
        pair = (value, total) if fold.fn == "max" else (total, value)
        better = loops.operation("not", loops.operation("le", *pair))
        if total.dtype.is_float:  # The first NaN beats everything.
            better = loops.operation("and", better, loops.operation("eq", total, total))
        at = expressions.cast(expressions.from_size(fold.at), place.dtype)
        at = Expr("splat", at.dtype, [at], is_vector=True) if place.is_vector else at
        return [f"{place.name} = {self.expr(loops.operation('where', better, at, place))};", step]


def _has_search_steps(total: Var) -> bool:
    return total.is_vector and total.dtype is DType.float32
