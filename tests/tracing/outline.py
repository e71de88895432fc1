"""Short views of a trace for assertions."""


def outline(trace):
    """Each call's path and its parent's."""
    return [(call.path, None if call.parent is None else trace.calls[call.parent].path) for call in trace.calls]


def calls_at(trace, path):
    return [call for call in trace.calls if call.path == path]


def call_at(trace, path):
    (call,) = calls_at(trace, path)
    return call


def weight_names(call):
    return {local: str(weight) for local, weight in call.weights.items()}
