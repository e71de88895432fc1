"""The recipe as users hold it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from weightport.core.arguments import as_patterns
from weightport.core.errors import NotFoundError, RecipeError
from weightport.recipes.document import MAX_BYTES, Document, parse_documents
from weightport.recipes.messages import choices
from weightport.recipes.params import Config
from weightport.recipes.planning.plan import Plan
from weightport.recipes.planning.planner import Planner
from weightport.recipes.positions import rules_by_position
from weightport.recipes.rules import Rule
from weightport.recipes.stages import Stage
from weightport.sources.open import open as open_source
from weightport.storage.configs import read_text
from weightport.storage.locations import local_path
from weightport.storage.publish import publish_bytes
from weightport.tensors.casts import Overflow
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.tensor import Tensor

_BUILTIN = Path(__file__).with_name("builtin")


class Recipe(Struct, frozen=True):
    """How one set of names and layouts becomes another. Methods return new recipes.

    >>> recipe = Recipe.from_data({"rules": [{"from": "h.{i}.w", "to": "layer_{i}.kernel", "ops": ["transpose"]}]})
    >>> dict(recipe.plan({"h.0.w": np.zeros((2, 3))}).checkpoint)
    {'layer_0.kernel': Tensor([3, 2], float64)}
    """

    stages: tuple[Stage, ...]

    @classmethod
    def open(cls, name_or_path: str | os.PathLike[str]) -> "Recipe":
        """A built-in recipe by its name, or a YAML file."""
        builtins = builtin_recipes()
        if isinstance(name_or_path, str) and (name := name_or_path.lower()) in builtins:
            return cls.from_text(_read(builtins[name]), name)
        path = local_path(name_or_path)
        if not os.path.exists(path):
            raise NotFoundError(f"{name_or_path} is neither a file nor a built-in recipe. {choices(path, builtins)}")
        return cls.from_text(_read(path), path.stem, str(path))

    @classmethod
    def from_text(cls, text: str, name: str = "recipe", origin: str | None = None) -> "Recipe":
        """A recipe from YAML. Several documents make a chain."""
        if not isinstance(text, str):
            raise RecipeError(f"from_text takes YAML as a str, not a {type(text).__name__}. For a file, use open.")
        return cls(tuple(Stage.parse(document, name) for document in parse_documents(text, origin or name)))

    @classmethod
    def from_data(cls, data: Mapping[str, Any], name: str = "recipe") -> "Recipe":
        """A recipe from what its YAML would hold. The recipe and each rule may have a `comment`, which `save` keeps."""
        return cls((Stage.parse(Document(data, name), name),))

    @classmethod
    def from_positions(cls, template: Any, prefix: str = "leaf_") -> "Recipe":
        """For a file that holds a flattened JAX tree as `leaf_0`, `leaf_1`, ...: the names come from `template`.

        The number of leaves and every shape must fit. Tensors without the prefix are dropped.
        """
        return cls.from_data({"rules": rules_by_position(template, prefix), "otherwise": "drop"}, "positions")

    @property
    def rules(self) -> list[Rule]:
        return [rule for stage in self.stages for rule in stage.rules]

    @property
    def guessed(self) -> list[Rule]:
        """The rules that inference could not verify, and that nobody has edited or accepted since."""
        return [rule for rule in self.rules if rule.guessed]

    @property
    def description(self) -> str:
        return self.stages[0].spec.description

    @property
    def data(self) -> dict[str, Any]:
        """What `from_data` takes."""
        if len(self.stages) > 1:
            raise RecipeError(f"{self!r} is a chain, which is no single mapping.")
        return self.stages[0].data

    @property
    def text(self) -> str:
        """The recipe as YAML."""
        from weightport.recipes.writing import stage_text

        return "---\n".join(map(stage_text, self.stages))

    def accept(self) -> "Recipe":
        """The same recipe with no rule marked as a guess."""
        return Recipe(tuple(stage.accept() for stage in self.stages))

    def inverse(self) -> "Recipe":
        """The recipe that undoes this one. Raises for rules that cannot be undone; see also `Plan.lossy`."""
        return Recipe(tuple(stage.inverse() for stage in reversed(self.stages)))

    def plan(
        self,
        source: Any,
        params: Mapping[str, Any] | None = None,
        config: Config = None,
        overflow: Overflow = "error",
        allow_unused: str | Iterable[str] = (),
    ) -> Plan:
        """Bind the recipe to a source, and check it from headers alone.

        `config` (a mapping, a config object or a file) replaces the one beside the source. Tensors that no rule takes
        are an error unless they match an `fnmatch` pattern in `allow_unused`.
        """
        if not isinstance(params, Mapping | None):
            raise RecipeError(f'params must be a mapping such as {{"heads": 12}}, not {params!r}.')
        patterns = as_patterns(allow_unused, "allow_unused", RecipeError)
        checkpoint = open_source(source)
        try:
            return Planner(checkpoint, params or {}, config, overflow, patterns).plan(self.stages)
        except BaseException:
            if isinstance(source, str | os.PathLike):
                checkpoint.close()
            raise

    def save(self, path: str | os.PathLike[str]) -> None:
        publish_bytes(local_path(path), self.text.encode())

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        names = " + ".join(dict.fromkeys(stage.name + " inverse" * stage.inverted for stage in self.stages))
        return f"<Recipe {names}: {len(self.rules)} rules>"


RecipeLike = Recipe | str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any]


def as_recipe(value: RecipeLike) -> Recipe:
    """A recipe from a built-in's name, a path, plain data, or a list of those to apply in order."""
    if isinstance(value, Recipe):
        return value
    if isinstance(value, str | os.PathLike):
        return Recipe.open(value)
    if isinstance(value, Mapping):
        return Recipe.from_data(value)
    if isinstance(value, Sequence) and value and not isinstance(value, bytes):
        return Recipe(tuple(stage for item in value for stage in as_recipe(item).stages))
    raise RecipeError(f"{value!r} is not a recipe. Give a name, a path, a Recipe, a mapping or a list of those.")


def apply_ops(ops: Sequence[Any], tensors: Sequence[Tensor], outputs: int = 1) -> list[Tensor]:
    """What ops, written as in a rule, make of a group of tensors."""
    source = {f"input {position}": tensor for position, tensor in enumerate(tensors)}
    targets = [f"output {position}" for position in range(outputs)]
    recipe = Recipe.from_data({"rules": [{"from": list(source), "to": targets, "ops": list(ops)}]})
    result = recipe.plan(Checkpoint(source)).checkpoint
    return [result[name] for name in targets]


def builtin_recipes() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in _BUILTIN.iterdir() if path.suffix == ".yaml"))


def _read(path: Path) -> str:
    return read_text(path, MAX_BYTES, "recipe", RecipeError)
