"""The ONNX front end."""

from planish.frontends.onnx.importer import import_onnx
from planish.frontends.onnx.loading import external_files

__all__ = ["external_files", "import_onnx"]
