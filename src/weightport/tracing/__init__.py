"""Recording a run of a model, and storing it."""

from weightport.tracing.record import trace
from weightport.tracing.traces import Call, Trace, TraceError, Weight

__all__ = ["Call", "Trace", "TraceError", "Weight", "trace"]
