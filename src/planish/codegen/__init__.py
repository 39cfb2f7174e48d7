"""From the Loop and Plan forms to source code."""

from planish.codegen.cpu import kernel_source, print_sources

__all__ = ["kernel_source", "print_sources"]
