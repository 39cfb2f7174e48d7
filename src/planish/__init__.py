"""Planish compiles trained neural networks into native code."""
