"""The loads and stores of a kernel: dense, strided, gathered, or through rows that are turned into columns."""

from __future__ import annotations

from anabranch.backends.native import expressions, poly
from anabranch.backends.native.ctext import NAMES
from anabranch.backends.native.expressions import Expr, Indirect
from anabranch.backends.native.kernels import Store, is_close, is_flag
from anabranch.backends.native.poly import Size
from anabranch.backends.native.statements import WIDEST, Scope, Statements
from anabranch.ir import DType


class Addressing(Statements):
    def _offsets(self, scales: dict[str, Size], scope: Scope) -> tuple[list[str], Size, list[tuple[Expr, Size]]]:
        """The terms of the first lane's address, the step between lanes, and the terms that are vectors themselves."""
        terms, places = [], []
        direct = [name for name in self._loops if name in scales]
        for name in [*direct, *(name for name in scales if isinstance(name, Indirect))]:
            if isinstance(name, Indirect) and scope.vector in name.expr.free:
                places.append((name.expr, scales[name]))
                continue
            factor = self._value(name.expr, scope) if isinstance(name, Indirect) else self._loops[name]
            terms.append(factor if scales[name] == 1 else f"{factor} * {self._size(scales[name])}")
        return terms, scales.get(scope.vector or "", 0), places

    def _spread(self, first: str, step: Size, places: list[tuple[Expr, Size]], scope: Scope) -> str:
        """The vector of a sum of terms."""
        parts = [f"v_splat_i64({first})"] * (first != "0") + ([f"v_steps({self._size(step)})"] if step != 0 else [])
        for place, scale in places:
            operands = [self._value(place, scope), f"v_splat_i64({self._size(scale)})"]
            parts.append(
                operands[0] if scale == 1 else self._apply("mul", place.dtype, place.dtype, operands, scope, True)
            )
        total = self._let(DType.int64, parts[0], scope, True)
        for part in parts[1:]:
            total = self._apply("add", DType.int64, DType.int64, [total, part], scope, True)
        return total

    def _place(
        self, pointer: str, dtype: DType, address: Size, scope: Scope
    ) -> tuple[str, Size, list[tuple[Expr, Size]]]:
        rest, scales = poly.linear(address, expressions.is_inner)
        base = self._parameter(f"{NAMES[dtype]} *", pointer if rest == 0 else f"{pointer} + {poly.text(rest)}")
        offset, step, places = self._offsets(scales, scope)
        return " + ".join([base, *offset]), step, places

    def _column(self, verb: str, pointer: str, dtype: DType, address: Size, scope: Scope) -> str | None:
        """The vector for an address, among the columns of rows that are turned outside the loop along them."""
        columns = self.plan.columns(address, dtype, scope.vector)
        if columns is None:
            return None
        variable, count = columns
        rows = Expr(verb, dtype, detail=(pointer, count), address=address - poly.variable(variable))
        scope = scope.outermost(rows.free)
        if rows not in scope.known:
            first, step, _ = self._place(pointer, dtype, rows.address, scope)
            name = scope.known[rows] = self._name()
            scope.lines.append(f"v_f32 {name}[{-(-count // WIDEST) * WIDEST}];")
            call = f"v_{verb}_columns({name}, {first}, {self._size(step)}, {scope.count}, {count});"
            (scope.lines if verb == "load" else scope.closing).append(call)
        return f"{scope.known[rows]}[{self._loops[variable]}]"

    def _load(self, pointer: str, dtype: DType, address: Size, scope: Scope) -> str:
        if column := self._column("load", pointer, dtype, address, scope):
            return column
        first, step, places = self._place(pointer, dtype, address, scope)
        name = NAMES[dtype]
        if places:
            return f"v_gather_{name}({first}, {self._spread('0', step, places, scope)}, {scope.count})"
        if step in (0, 1):
            return f"v_load_{name}({first}, {scope.count})" if step else f"*({first})"
        if is_close(step, dtype):
            return f"v_load_close({first}, {step}, {scope.count})"
        return f"v_{'stretched' if is_flag(step) else 'strided'}_{name}({first}, {self._size(step)}, {scope.count})"

    def _store(self, store: Store, scope: Scope) -> None:
        dtype, name = store.value.dtype, NAMES[store.value.dtype]
        if store.combine == "set" and not store.scattered:  # It need not be repeated in loops that it ignores.
            key = Expr("store", dtype, [store.value], store.pointer, store.address)
            outer = scope.outermost(key.free)
            if outer is not scope and key in outer.known:
                return
            scope, outer.known[key] = outer, ""
        value = self._lanes(store.value, scope) if scope.vector else self._value(store.value, scope)
        if store.combine != "set":
            old = self._let(dtype, self._load(store.pointer, dtype, store.address, scope), scope, scope.vector)
            fn = expressions.combination(store.combine, dtype)
            value = self._apply(fn, dtype, dtype, [value, old], scope, scope.vector)
        if column := self._column("store", store.pointer, dtype, store.address, scope):
            scope.lines.append(f"{column} = {value};")
            return
        first, step, _ = self._place(store.pointer, dtype, store.address, scope)
        if not scope.vector:
            scope.lines.append(f"*({first}) = {value};")
        elif step == 1:
            scope.lines.append(f"v_store_{name}({first}, {value}, {scope.count});")
        else:
            spread = "v_store_close" if is_close(step, dtype) else f"v_spread_{name}"
            scope.lines.append(f"{spread}({first}, {self._size(step)}, {value}, {scope.count});")
