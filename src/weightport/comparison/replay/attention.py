"""Scaled dot-product attention with its heads, masks and rotary positions, from projections to merged result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from weightport.comparison.arrays.layouts import Shape, Window
from weightport.comparison.arrays.numerics import rounded, single
from weightport.comparison.replay.steps import Form, Step, Table

# Each turns an array into (examples, tokens, channels).
ORDERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tokens": lambda array: array.reshape(-1, *array.shape[-2:]),
    "time first": lambda array: array.swapaxes(0, 1),
    "split": lambda array: array.reshape(*array.shape[:2], -1),
    "heads first": lambda array: ORDERS["split"](array.swapaxes(1, 2)),
}
_HIDDEN = np.float32(-1e30)


@dataclass(frozen=True)
class Projection:
    """The queries, keys or values: a source, or part of its channels."""

    source: int
    order: str
    window: Window | None = None

    def read(self, step: Step) -> np.ndarray:
        def cut() -> np.ndarray:
            whole = ORDERS[self.order](single(step.sources[self.source]))
            return self.window.apply(whole).reshape(*whole.shape[:2], -1) if self.window else whole

        return step.remember(self, cut)


@dataclass(frozen=True)
class Mask:
    """A source that acts on the logits."""

    source: int
    shape: Shape
    """The source as (examples, heads, queries, keys), with 1 where it is broadcast."""
    meaning: Literal["keep", "hide", "add"]
    heads_last: bool = False

    def addend(self, step: Step, example: np.ndarray, token: np.ndarray) -> np.ndarray:
        source = step.sources[self.source]
        table = (np.moveaxis(source, -1, -3) if self.heads_last else source).reshape(self.shape)
        rows = single(table[example % self.shape[0], :, token % self.shape[2]])
        if self.meaning == "add":
            return np.maximum(rows, _HIDDEN)
        return np.where((rows != 0) == (self.meaning == "keep"), np.float32(0), _HIDDEN)


@dataclass(frozen=True)
class Rope:
    interleaved: bool
    base: float = 10_000.0
    fraction: float = 1.0
    """The share of each head that is rotated."""
    backwards: bool = False

    def angles(self, positions: np.ndarray, head_size: int) -> np.ndarray:
        pairs = int(head_size * self.fraction) // 2
        return positions[..., None] * self.base ** -(np.arange(pairs) / max(pairs, 1)) * (-1 if self.backwards else 1)

    def rotate(self, x: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Rotate (..., tokens, heads, size), given each token's position."""
        angles = self.angles(positions, x.shape[-1])[:, None]
        cos, sin, pairs = single(np.cos(angles)), single(np.sin(angles)), angles.shape[-1]
        first = slice(0, 2 * pairs, 2) if self.interleaved else slice(pairs)
        second = slice(1, 2 * pairs, 2) if self.interleaved else slice(pairs, 2 * pairs)
        turned = x.copy()
        turned[..., first] = x[..., first] * cos - x[..., second] * sin
        turned[..., second] = x[..., first] * sin + x[..., second] * cos
        return turned


@dataclass(frozen=True)
class Attention(Form):
    query: Projection
    key: Projection
    value: Projection
    output: Table
    heads: int
    scale: float
    masks: tuple[Mask, ...] = ()
    sees: tuple[int | None, int | None] = (None, None)
    """How many tokens a query sees behind and ahead of itself; (None, 0) is causal."""
    rope: Rope | None = None
    cap: float | None = None
    """The limit that a tanh keeps the logits within."""
    tiled: bool = False
    """Whether shared key heads are repeated as 0 1 0 1 rather than 0 0 1 1."""
    rounded_stages: tuple[str, ...] = ()
    """Which of "logits" and "weights" pass through the dtype `rounded_to`."""
    rounded_to: str = "float32"

    @property
    def operands(self) -> tuple[int, ...]:
        return self.query.source, self.key.source, self.value.source

    @property
    def table(self) -> Table:
        return self.output

    @property
    def width(self) -> int:
        return self.output.width or 0

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def predict(self, step: Step, rows: np.ndarray) -> np.ndarray:
        example, token = self._places(step, rows)
        products = (self.query, self.key, self.output, self.heads, self.rope, self.tiled)
        logits = step.remember(products, lambda: self._products(step, example, token)) * np.float32(self.scale)
        logits = np.tanh(logits / self.cap) * self.cap if self.cap else logits
        logits = self._rounded("logits", logits) + self.addends(step, rows)
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        weights = self._rounded("weights", weights / weights.sum(axis=-1, keepdims=True))
        values = self._by_head(self.value.read(step))
        return self._for_each_example(weights, values, example).reshape(len(rows), -1)

    def addends(self, step: Step, rows: np.ndarray) -> np.ndarray:
        """What masks and biases add to the logits of the rows, as (queries, heads, keys)."""
        example, token = self._places(step, rows)
        queries, keys = self.query.read(step).shape[1], self.key.read(step).shape[1]
        ahead = np.arange(keys) - (token[:, None, None] + keys - queries)
        most_behind, most_ahead = (keys + queries if limit is None else limit for limit in self.sees)
        total = np.where((ahead > most_ahead) | (-ahead > most_behind), _HIDDEN, np.float32(0))
        for mask in self.masks:
            total = np.maximum(total + mask.addend(step, example, token), _HIDDEN)
        return np.broadcast_to(total, (len(rows), self.heads, keys))

    def _places(self, step: Step, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The example and the token of each row."""
        examples, tokens, _ = self.query.read(step).shape
        return (rows % examples, rows // examples) if self.query.order == "time first" else np.divmod(rows, tokens)

    def _products(self, step: Step, example: np.ndarray, token: np.ndarray) -> np.ndarray:
        """The unscaled logits of the sampled queries, as (queries, heads, keys)."""
        queries, keys = self._by_head(self.query.read(step)), self._by_head(self.key.read(step))
        chosen, earlier = queries[example, token], keys.shape[1] - queries.shape[1]
        if self.rope:
            chosen, keys = self.rope.rotate(chosen, token + earlier), self.rope.rotate(keys, np.arange(keys.shape[1]))
        return self._for_each_example(chosen, keys.swapaxes(1, 3), example)

    def _for_each_example(self, left: np.ndarray, right: np.ndarray, example: np.ndarray) -> np.ndarray:
        """Multiply (queries, heads, n) by (examples, n, shared heads, m), head by head."""
        shared = right.shape[2]
        of_head = np.arange(self.heads) % shared if self.tiled else np.arange(self.heads) // (self.heads // shared)
        result = np.empty((*left.shape[:2], right.shape[-1]), np.float32)
        for index in np.unique(example):
            matrices = right[index].swapaxes(0, 1)
            matrices = matrices if shared == self.heads else matrices[of_head]
            result[example == index] = (left[example == index].swapaxes(0, 1) @ matrices).swapaxes(0, 1)
        return result

    def _by_head(self, projection: np.ndarray) -> np.ndarray:
        return projection.reshape(*projection.shape[:2], -1, self.head_size)

    def _rounded(self, stage: str, values: np.ndarray) -> np.ndarray:
        return rounded(values, self.rounded_to) if stage in self.rounded_stages else values
