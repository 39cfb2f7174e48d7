"""From a graph to a plan: fusion, layout, binding and memory."""
