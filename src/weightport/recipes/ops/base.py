"""What every op has."""

import dataclasses
from itertools import zip_longest
from typing import Any, ClassVar, TypeVar

import msgspec

from weightport.core.errors import RecipeError
from weightport.recipes.context import Context
from weightport.tensors.derived import Computed
from weightport.tensors.regions import replaced, whole
from weightport.tensors.tensor import Tensor

Integer = int | str  # Text is an expression.

OPS: dict[str, type["Op"]] = {}

_Kind = TypeVar("_Kind", bound=type["Op"])


class Op:
    """One step of a rule. It builds lazy tensors, so it sees shapes and dtypes but no values.

    An op of your own is a frozen dataclass whose fields are its arguments. It raises ValueError for a tensor that
    it cannot take. Put an instance in a rule's `ops`, or register the class to use its `name` in files:

        @Op.register
        @dataclass(frozen=True)
        class Roll(Op):
            name = "roll"
            by: int

            def apply(self, tensor, context):
                return self.computed(lambda values: np.roll(values, self.by), tensor)

            def inverse(self):
                return Roll(-self.by)
    """

    __slots__ = ()

    name: ClassVar[str] = ""

    def apply(self, tensor: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    def inverse(self) -> "Op":
        raise RecipeError(f"`{self}` loses information, so it has no inverse. State one with `inverse:` in the rule.")

    def count(self, inputs: int, outputs: int) -> int:
        """How many tensors the op makes of `inputs`, in a rule that writes `outputs` names."""
        return inputs

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        return [self.apply(tensor, context) for tensor in tensors]

    def gather(self, contexts: list[Context]) -> list[Context]:
        """A chance to merge the matches of a rule, before each is transformed."""
        return contexts

    def transform(self, context: Context) -> list[Context]:
        context.tensors = self.apply_group(context.tensors, context)
        if len(context.tensors) != len(context.sources):
            names = tuple(dict.fromkeys(name for names in context.sources for name in names))
            context.sources = [names] * len(context.tensors)
        return [context]

    @staticmethod
    def register(kind: _Kind) -> _Kind:
        """Let recipes name this op."""
        is_op = isinstance(kind, type) and issubclass(kind, Op)
        if not is_op or not kind.name or not (issubclass(kind, BuiltinOp) or dataclasses.is_dataclass(kind)):
            raise RecipeError(f"{kind!r} cannot be registered: an op is a dataclass that extends Op and has a `name`.")
        if kind.name in OPS and OPS[kind.name].__module__ != kind.__module__:
            raise RecipeError(f"There is an op named {kind.name!r} already.")
        OPS[kind.name] = kind
        return kind

    @staticmethod
    def computed(function: Any, tensor: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """`function(array)` of a whole tensor, run when the result is read."""
        return Computed(function, [tensor], tensor.shape if shape is None else shape, tensor.type)

    def arguments(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        defaults = defaults_of(type(self))
        return {key: value for key, default in defaults.items() if (value := getattr(self, key)) not in (default, {})}

    def written(self) -> str | dict[str, Any]:
        """The op as a recipe states it."""
        name, arguments = self.name or type(self).__name__, self.arguments()
        if len(arguments) == 1 and (first := next(iter(defaults_of(type(self))))) in arguments:
            return {name: arguments[first]}
        return {name: arguments} if arguments else name

    def __str__(self) -> str:
        written = self.written()
        if isinstance(written, str):
            return written
        ((name, arguments),) = written.items()
        return f"{name}: {arguments}".replace("'", "")


class BuiltinOp(Op, msgspec.Struct, frozen=True):
    """Our own ops are structs: a dataclass takes a millisecond to define, which every command would pay for each."""


def defaults_of(kind: type[Op]) -> dict[str, Any]:
    """An op's arguments in order, each with its default or else `NODEFAULT`."""
    if issubclass(kind, BuiltinOp):
        fields = zip_longest(kind.__struct_fields__[::-1], kind.__struct_defaults__[::-1], fillvalue=msgspec.NODEFAULT)
        return dict(reversed([*fields]))
    own: tuple[Any, ...] = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {one.name: msgspec.NODEFAULT if one.default is dataclasses.MISSING else one.default for one in own}


def axis_of(tensor: Tensor, axis: int, extra: int = 0) -> int:
    """`axis` counted from the front, in a tensor that will have `extra` more."""
    rank = tensor.ndim + extra
    if not -rank <= axis < rank:
        raise ValueError(f"it has no axis {axis}")
    return axis % rank


def along(tensor: Tensor, axis: int, index: int | slice) -> Tensor:
    """`tensor[..., index]` on one axis, without the cost of general indexing."""
    chosen = range(tensor.shape[axis])[index]
    if isinstance(chosen, range):
        return tensor.select(replaced(whole(tensor.shape), axis, chosen))
    return along(tensor, axis, slice(chosen, chosen + 1)).reshape(tensor.shape[:axis] + tensor.shape[axis + 1 :])
