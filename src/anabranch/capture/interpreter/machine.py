"""The state of one attempt at a capture, and the steps that every part of the interpreter is made of."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

from anabranch.capture.flow import bounding, failures, pinning, pools
from anabranch.capture.flow.paths import Checkpoint, Paths
from anabranch.capture.interpreter.heap import Heap, Slot
from anabranch.capture.interpreter.signals import (
    EAGER_REMEDY,
    Exhausted,
    Exit,
    Failure,
    ForeignCall,
    Refusal,
    Split,
    explain,
)
from anabranch.capture.interpreter.values import DEAD, Cell, Choice, Frame, Unknown
from anabranch.capture.plan import Plan, Report, Site
from anabranch.capture.pytorch.identity import Identities
from anabranch.capture.training.records import Records
from anabranch.capture.world.boundary import Boundary
from anabranch.capture.world.outside import Outside
from anabranch.errors import CaptureError
from anabranch.ir import CertainFailure, Location, Node, Op, Region, Value, ops, structure
from anabranch.ir.explaining import is_in_library

_TAKE_FROZEN = (ops.detach, ops.size, ops.store, ops.gradient, ops.loop)  # They compute nothing from a leaf.
# After one of these, an older tensor may have a history.
_MAY_GIVE_HISTORY = {ops.write, ops.watch, ops.call, ops.checkpoint, ops.custom_gradient, ops.opaque}

# The work of one attempt. A deep model has many weights, and so it gets more. All attempts together get a multiple.
MAX_REGIONS, REGIONS_PER_INPUT, FULL_ATTEMPTS = 16_000, 100, 3
_SIMPLIFY = f"nest fewer generators, loops and recursive calls, or {EAGER_REMEDY}"


class Machine(Paths):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self.report = plan, Report(pins=plan.pins)
        self.outside = Outside(plan)
        self.boundary = Boundary(self)
        self.heap = Heap(self, self.boundary)
        self.pools = pools.Pools(self)
        self.ambient = self.heap.new(Cell, {})  # PyTorch's modes, and the values of context variables.
        self.handlers: list[failures.Handler] = []
        self.handling: list[Any] = []  # The exceptions whose `except` clauses are running.
        self.handles_own = False  # Whether a clause has named an exception that the program itself raised.
        self.roots: list[Any] = []  # The frames and the context managers that are under way.
        # The classes whose objects may be in two rows of graph lists, and whether the user's own code put them there.
        self.doubled: dict[type, bool] = {}
        self.marks_arguments: set[Location | None] = set()  # Where `requires_grad_` has met an argument.
        self.marked: list[tuple[Value, bool, Location | None]] = []  # The other tensors that it has met.
        self.versions_read: dict[Value, Location | None] = {}
        self.running: list[Frame] = []  # The generators that are being resumed.
        self.waiting = self.heap.new(Cell, {"count": 0})  # How many generators stand inside a `try` or a `with`.
        self.last_wait: Location | None = None
        self.activations: list[Any] = []
        self.loops: list[Any] = []  # The graph loops that are being built.
        self.cursors: list[Any] = []  # Of the loops that are open.
        self.memory: dict[Hashable, Any] = {}  # What is known of each loop and function, by place and call path.
        self.key_order: dict[int, dict[Any, None]] = {}  # Keys written to dicts whose order is not tracked by path.
        self.hooks: dict[Slot, Location | None] = {}  # The entries that the call makes in outside tables of hooks.
        self.identities = Identities(self)
        self.inference: dict[
            Node, bool
        ] = {}  # The nodes under a `torch.inference_mode` of the program's, with its flag.
        self.producers: dict[Value, Any] = {}  # The call of PyTorch that last gave or changed each tensor.
        self.unmarked: dict[Node, Value] = {}  # Nodes that are to say how a printed tensor was made.
        self.horizon = 0  # Objects born up to here were made outside every region.
        self.work = 0  # How many nodes other than constants were emitted.
        self.rolled = False  # Whether a loop with a known count became a graph loop.
        self.unrolled_at: tuple[int, ...] = ()  # The iteration of each short unrolled loop that is open.
        self.peeling = 0  # How many peeled iterations are open.
        self.calls_python = False
        self.wants_constants = False  # Whether known sizes and numbers might have avoided a refusal.
        self.cached: dict[int, Any] = {}  # What functions under `lru_cache` gave, by id.
        self.resizes: set[Site] = set()  # Where a `resize_` or `.data =` is a guess, which the whole graph may refute.
        self.weight_caches: dict[int, tuple[Region, int]] = {}  # Where each `autocast` block began.
        self.taken_for_untracked: set[Value] = set()  # Said not to require grad, since the call is under `no_grad`.
        self.forward_variables: list[Value] = []  # Those of the forward-mode transforms that are open.
        self.reentrant = 0  # How many reentrant checkpoints are open.
        self.longest_tuples: dict[int, dict[Hashable, int]] = {}  # By place, and by the passes of the open loops.
        self.longest_texts: dict[int, dict[Hashable, int]] = {}  # The same for the values in a string.
        self.growing_tuples: set[Site] = set()
        self.grows_strings = False
        self.loggers: list[Any] = []  # Those for which the graph formats messages.
        self.may_fix_results = False  # Whether `Plan.fixes_results` could matter.
        self.lost_attributes: set[tuple[type, str]] = set()  # Of tuples that `ab.eager` functions return.
        self.swapped: dict[tuple[int, Any], Any] = {}  # What the slots held that `functional_call` sets for a while.
        self.copied_inputs: list[tuple[Value, Value]] = []  # Each with its copy by `deepcopy`.
        self.spelt: list[Value] = []  # Ints whose text the program may look into.
        self.variables: set[Value] = set()  # Tensors on which the program called `requires_grad_`.
        self.training = Records()
        self.failures: list[Failure] = []
        self.caller: Location | None = None
        self.last_place: Location | None = None  # In the user's code.
        self.discarded: Any = None  # The expression whose value the current statement drops.
        self.graph_loops = 0  # How many have been made.
        self.shown_later: dict[
            type, Location | None
        ] = {}  # Classes whose `__repr__` Python calls, when a text is used.
        self.iterations = 0  # Of loops, interpreted in line.
        self.first_defaults: dict[Any, tuple[Any, Any]] = {}  # Where each `defaultdict` first made a value.
        self.calling: Any = None  # The call expression that was evaluated last.
        self.own_call: Any = None  # The same, in the user's code.
        self.temporaries: set[int] = set()  # Iterators that were made as arguments of the call under way.
        self._earlier_regions = plan.regions
        self._places: dict[Hashable, Location] = {}
        self._operation: tuple[Checkpoint, list[bool]] | None = None

    def append(self, op: Op, operands: Sequence[Value], attrs: dict[str, Any], *args: Any, **kwargs: Any) -> Node:
        takes_frozen = op in _TAKE_FROZEN and "keeps_flag" not in attrs
        if self.training.switches and not takes_frozen and not op.name.startswith("list_"):
            operands = [ops.detach(x) if self.is_frozen(x) else x for x in operands]
        node = super().append(op, operands, attrs, *args, **kwargs)
        self.work += bool(node.operands)
        if op in _MAY_GIVE_HISTORY and node.attrs.get("tracked", True):
            self.untracked.clear()
        if (inference := self.heap.fields[id(self.ambient)].get("inference")) is not None:
            self.inference[node] = inference
        return node

    def is_frozen(self, x: Value) -> bool:
        """Whether the program has switched off `requires_grad` of this leaf, on the path at hand."""
        flag = self.known(self.heap.get(self.training.switches[x])) if x in self.training.switches else True
        if flag is None:
            raise Refusal("whether a leaf requires grad here is known only at run time", "set it alike on all paths")
        return not flag

    def is_visible(self, x: Value) -> bool:
        """Whether the value is an input, or was made in a region that is still open."""
        return x in self.outside.by_value or any(x.node in region.nodes for region, _ in self.scopes)

    def enter(self, region: Any) -> None:
        if len(self.scopes) == 1:
            self.horizon = self.heap.births
        self.plan.regions += 1
        self.untracked.clear()  # The region may run again, after a later write.
        most = MAX_REGIONS + REGIONS_PER_INPUT * len(self.outside.inputs)
        if self.plan.regions > min(self._earlier_regions + most, FULL_ATTEMPTS * most):
            raise Exhausted(f"capture has followed more than {MAX_REGIONS:,} run-time branches and loops", _SIMPLIFY)
        super().enter(region)

    def is_transient(self, value: Any) -> bool:
        """Whether the program made this object in a region that may not run, or may run many times."""
        return len(self.scopes) > 1 and self.heap.born.get(id(value), 0) > self.horizon

    def locate(self, line: int) -> None:
        """Point at a line of the current function. The interpreter's own Python counts as part of its caller."""
        code = self.frame.code
        if code.is_internal:
            self.location = self.caller
            return
        key = id(self.caller), code, line
        if key not in self._places:
            self._places[key] = Location(code.file, line, code.name, self.caller)
        self.location = self.last_place = self._places[key]

    def note(self, decision: str) -> None:
        if self.location is not None and not self.frame.code.is_internal:
            self.report.decisions.setdefault(self.location, set()).add(decision)

    def throw(self, kind: type[BaseException], *args: Any) -> NoReturn:
        """Raise an exception in the user's program."""
        failures.raise_new(self, self.heap.new(kind, {"args": args}))

    def require(self, condition: Any, cause: str, remedy: str = EAGER_REMEDY) -> None:
        """Refuse unless the bool holds. Where only a run can tell, it is the run that refuses."""
        if self.known(condition) is False and len(self.scopes) == 1:
            raise Refusal(cause, remedy)
        structure.require(condition, CaptureError, explain(cause, remedy, self.location))

    @property
    def refuses_late(self) -> bool:
        """Whether only the run that needs an unknown value is refused.

        The program's own exceptions may take the same path, and the user cannot change a library's handler.
        """
        return self.handles_own or (self.plan.defers and bool(self.handling) and is_in_library(self.location))

    def lacks(self, value: Unknown) -> NoReturn:
        """The program uses a value that the graph does not have."""
        if not self.refuses_late:
            raise Refusal(value.reason)
        self.require(False, value.reason)
        raise Exit(DEAD)

    def fail(self, error: Exception) -> NoReturn:
        """Stop for an exception that the interpreter itself raised. The user's program never sees it."""
        self.failures.append(Failure(error))
        raise self.failures[-1]

    def unhandled(self, outcome: Any) -> Any:
        return failures.unhandled(self, outcome)

    def refused(self, condition: Value, truth: bool, refusal: Refusal, is_open: bool = False) -> None:
        if not self.loops or not any(loop.can_unroll for loop in self.loops):
            why = f"one side of the branch cannot be captured: {refusal.cause}"
            bounding.keep_from(self, condition, truth, why)
            if not is_open:  # Most of a function follows its early returns, and is refused for other reasons.
                pinning.pin_inputs(self, condition, why)

    def can_defer(self, refusal: Refusal, branch: Location | None) -> bool:
        return self.plan.defers and isinstance(refusal, ForeignCall) and is_in_library(branch)

    def pin(self, value: Value) -> Any:
        return pinning.pin(self, value)

    def example(self, value: Value) -> Any:
        """The example's number behind a value, or None. Nothing may depend on the answer but a first guess."""
        return pinning.example(self, value)

    def decide(self, value: Any) -> bool:
        """The truth of a run-time number, inside an `operation`."""
        if isinstance(value, Value) and value.type.kind is not bool:
            value = value.ne(0)
        answer = self.known(value)
        if answer is None:
            assert self._operation is not None
            start, answers = self._operation
            if not answers or not self._is_since(start, value):
                raise Split(value)
            answer = answers.pop(0)
            self.assume(value, answer)
        return answer

    def concrete(self, value: Any) -> Any:
        """The one alternative of a value, inside an `operation`."""
        value = self.refine(value)
        while type(value) is Choice:
            assert self._operation is not None
            if not any(self._is_since(self._operation[0], when) for when, _ in value.options):
                raise Split(value)
            options = value.options
            value = self.refine(next((option for when, option in options[:-1] if self.decide(when)), options[-1][1]))
        if type(value) is Unknown:
            self.lacks(value)
        return value

    def _is_since(self, start: Checkpoint, value: Value) -> bool:
        regions = [start.scopes[-1][0].nodes[start.nodes :], *(r.nodes for r, _ in self.scopes[len(start.scopes) :])]
        return any(value.node in nodes for nodes in regions)

    def operation(self, function: Callable[[], Any], leaf: bool = False, answers: tuple[bool, ...] = ()) -> Any:
        """Run a step that may `decide` things known only at run time: it starts again on each side of a branch.

        A `leaf` step only emits nodes, and so it can be tried first where an `except` clause waits for its failure.
        """
        start, outer = self.checkpoint(), self._operation
        self._operation = start, list(answers)
        try:
            result = function()
            if self._operation[1]:
                raise Refusal("this call asks about run-time values in an order that capture cannot repeat")
            caught = failures.intercepted(self, self.region.nodes[start.nodes :]) if leaf and self.handlers else []
            if not caught:
                return result
        except CertainFailure as failure:
            if leaf:
                self.restore(start)
            self.throw(failure.kind, str(failure))
        except Split as split:
            caught, question = [], split.question
        finally:
            self._operation = outer
        if caught:
            return failures.probe(self, start, caught, lambda: self.operation(function, False, answers))

        def again(*answer: bool) -> Any:
            return self.operation(function, leaf, (*answers, *answer))

        if type(question) is Choice or not self._is_since(start, question):
            self.restore(start)
            return (
                self.each(question, lambda _: again())
                if type(question) is Choice
                else self.fork(question, again, again)
            )
        # The step computed the condition itself, and will compute another like it: that one is given the answer.
        kept = self.region.nodes[start.nodes :]
        if len(self.open_branches) > start.open_branches or any(node.has_effect for node in kept):
            raise Refusal("this call has effects, and then needs a value that is known only at run time")
        self.restore(start)
        self.region.nodes += kept
        if leaf and self.handlers and failures.intercepted(self, kept):
            raise Refusal("the structure of this result is known only at run time, and so is its failure under `try`")
        return self.fork(question, lambda: again(True), lambda: again(False), learn=False)

    def emit(self, function: Callable[[], Any]) -> Any:
        return self.operation(function, leaf=True)
