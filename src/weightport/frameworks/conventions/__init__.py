"""How each framework names and lays out the weights of its layers, and the way from one convention to another."""

from weightport.frameworks.conventions.forms import Form, Layer, Leaf
from weightport.frameworks.conventions.table import CONVENTIONS, Convention

__all__ = ["CONVENTIONS", "Convention", "Form", "Layer", "Leaf"]
