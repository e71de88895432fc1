"""ONNX: the initializers of a model's graphs, inside its protobuf or in files beside it."""
