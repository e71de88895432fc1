"""Recording a run of a model, and storing it."""

from weightport.tracing.traces import Call, Trace, Weight

__all__ = ["Call", "Trace", "Weight"]
