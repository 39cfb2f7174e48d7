"""What the compiler knows about the machines it writes code for."""

from planish.targets.cpu import Target, host_features, target, target_names

__all__ = ["Target", "host_features", "target", "target_names"]
