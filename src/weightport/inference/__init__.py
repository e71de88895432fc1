"""Working out a recipe from the two models, and the whole port in one call. See docs/porting.md."""

from weightport.inference.infer import InferenceError, infer
from weightport.inference.port import Port, PortError, port

__all__ = ["InferenceError", "Port", "PortError", "infer", "port"]
