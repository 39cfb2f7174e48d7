"""Where a run's time goes: a table of kernels, a timeline, and a page with the time and the code."""

from planish.profiling.results import Profile
from planish.profiling.timing import profile

__all__ = ["Profile", "profile"]
