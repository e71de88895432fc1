"""The ops of a rule, fitted between its two patterns."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from weightport.core.errors import RecipeError, WeightportError
from weightport.core.limits import MAX_RANK, MAX_TENSORS
from weightport.recipes.context import Context
from weightport.recipes.ops import Op, parse_op
from weightport.recipes.ops.fresh import Init
from weightport.recipes.ops.groups import Stack, Tie, Unstack
from weightport.recipes.patterns import Pattern
from weightport.tensors.tensor import Tensor

_MAX_BYTES = 1 << 50


class MisfitError(RecipeError):
    """A tensor that an op cannot take."""


class Pipeline(Struct, frozen=True, dict=True):
    ops: tuple[Op, ...] = ()
    counts: tuple[int, ...] = (1,)
    """How many tensors there are before each op, and after the last."""
    steps: tuple[int, ...] = ()
    """Under which number each op keeps its note in the record."""

    @classmethod
    def parse(cls, written: Sequence[Any], source: Pattern, target: Pattern | None, first_step: int = 0) -> "Pipeline":
        """The ops with what the patterns imply: the capture to stack over, and a tie."""
        ops = [parse_op(op) for op in written]
        if target:
            _name_capture(ops, Stack, source.captures - target.captures)
            _name_capture(ops, Unstack, target.captures - source.captures)
        inputs, outputs = (len(source.members), len(target.members)) if target else (1, 1)
        counts = [inputs]
        for op in ops:
            counts.append(op.count(counts[-1], outputs))
        if counts[-1] == 1 < outputs:
            ops.append(Tie())
            counts.append(outputs)
        if counts[-1] not in (0, outputs):
            advice = "Join them with concat, stack or sum, or give each a name."
            if counts[-1] < outputs:
                advice = "Several groups in one pattern multiply out; to pair names one by one, list them."
            raise RecipeError(
                f"the rule has {counts[-1]} tensors for {outputs} name{'s' * (outputs > 1)} in `to`. {advice}"
            )
        return cls(tuple(ops), tuple(counts), tuple(range(first_step, first_step + len(ops))))

    def inverse(self) -> "Pipeline":
        ops = tuple(op.inverse() for op in reversed(self.ops))
        return Pipeline(ops, self.counts[::-1], tuple(~step for step in reversed(self.steps)))

    @cached_property
    def texts(self) -> tuple[str, ...]:
        return tuple(map(str, self.ops))

    @property
    def initializes(self) -> bool:
        return any(isinstance(op, Init) for op in self.ops)

    @property
    def stacks(self) -> list[Stack | Unstack]:
        """The ops that stack or unstack over a capture."""
        return [op for op in self.ops if isinstance(op, Stack | Unstack) and op.over]

    def run(self, contexts: list[Context]) -> list[Context]:
        for op, step, outputs in zip(self.ops, self.steps, self.counts[1:], strict=True):
            done: list[Context] = []
            for context in op.gather(contexts):
                context.step, context.outputs, before = step, outputs, context.tensors
                try:
                    done += op.transform(context)
                except WeightportError:
                    raise
                except (ValueError, LookupError, TypeError, OverflowError) as error:
                    raise _misfit(op, context, before, error) from error
                if len(done) > MAX_TENSORS:
                    raise RecipeError(f"`{op}` makes more than {MAX_TENSORS:,} tensors.")
            contexts = done
        if self.ops:
            _check_results(contexts)
        return contexts


def described(tensors: list[Tensor]) -> str:
    return ", ".join(list(dict.fromkeys(f"{tensor.type} {list(tensor.shape)}" for tensor in tensors))[:4])


def _name_capture(ops: list[Op], kind: type[Stack | Unstack], one_sided: frozenset[str]) -> None:
    found = [(position, op) for position, op in enumerate(ops) if isinstance(op, kind)]
    if len(found) == len(one_sided) == 1 and found[0][1].over is None:
        ops[found[0][0]] = replace(found[0][1], over=min(one_sided))


def _check_results(contexts: list[Context]) -> None:
    shapes = set()  # A model has few shapes and many tensors.
    for context in contexts:
        if len(context.tensors) != context.outputs:
            raise RecipeError(f"the ops make {len(context.tensors)} tensors for {context.outputs} names.")
        for tensor in context.tensors:
            if tensor.type.kind == "packed" and tensor.raw is tensor:
                raise RecipeError(f"{context.name!r} is packed. Open the file with dequantize=True (--dequantize).")
            if tensor.shape not in shapes:
                shapes.add(tensor.shape)
                if tensor.ndim > MAX_RANK or not 0 <= tensor.nbytes <= _MAX_BYTES:
                    raise RecipeError(f"the ops give {context.name!r} the impossible shape {list(tensor.shape)}.")


def _misfit(op: Op, context: Context, tensors: list[Tensor], error: Exception) -> MisfitError:
    reason = str(error).rstrip(".")
    what = f"{context.name!r} ({described(tensors)})" if tensors else "this rule"
    return MisfitError(f"`{op}` does not fit {what}: {reason[:1].lower()}{reason[1:]}.")
