"""What a rule's conditions and ops can see while a plan is made."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from weightport.recipes.expressions import as_integer, parse_expression
from weightport.recipes.params import Params
from weightport.recipes.record import Memo
from weightport.recipes.templates import Captures
from weightport.tensors.casts import Overflow
from weightport.tensors.tensor import Tensor

TENSOR_FACTS: dict[str, Callable[[Tensor], Any]] = {
    "shape": lambda tensor: list(tensor.shape),
    "ndim": lambda tensor: len(tensor.shape),
    "dtype": lambda tensor: tensor.type.name,
}


class Environment(Struct, frozen=True):
    """What all the rules of one recipe share."""

    params: Params
    tensors: Mapping[str, Tensor]
    overflow: Overflow
    lossy: dict[str, None] = {}
    """Sentences on what is lost or assumed, as an ordered set."""

    def admit(self, where: str, loss: str) -> None:
        self.lossy[f"{where}: {loss}."] = None


class Context(Struct):
    """One match of a rule on its way through the ops."""

    environment: Environment
    where: str
    captures: Captures
    tensors: list[Tensor]
    sources: list[tuple[str, ...]]
    """For each tensor, the names that it is made from."""
    memo: Memo
    outputs: int = 1
    """How many tensors the running op must make."""
    step: int = 0
    """The position of the running op in the rule; `~position` while its inverse runs."""

    def __call__(self, name: str) -> Any:
        """What a name in an expression stands for."""
        if name in self.captures:
            value = self.captures[name]
            return int(value) if isinstance(value, str) and value.isdecimal() else value
        if name in TENSOR_FACTS and self.tensors:
            return TENSOR_FACTS[name](self.tensors[0])
        return self.environment.params(name)

    @property
    def name(self) -> str:
        """The first source name, for messages."""
        return next((name for names in self.sources for name in names), "the new tensor")

    def value(self, argument: Any) -> Any:
        """An op's argument, worked out if it is an expression."""
        if not isinstance(argument, str):
            return argument
        return self(argument) if argument.isidentifier() else parse_expression(argument)(self)

    def integer(self, argument: Any) -> int:
        return as_integer(self.value(argument), argument)

    def remember(self, note: Any) -> None:
        """Keep a small JSON value in the output's record, where the op's inverse finds it as `note`."""
        self.memo = replace(self.memo, notes={**self.memo.notes, self.step: note})

    @property
    def note(self) -> Any:
        return self.memo.notes.get(~self.step) if self.step < 0 else None

    def admit(self, loss: str) -> None:
        """Tell the user of something that is lost or assumed."""
        self.environment.admit(self.where, loss)
