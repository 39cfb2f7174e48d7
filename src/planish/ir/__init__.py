"""The four forms (Graph, Kernel, Loop, Plan) and the sizes and types they share."""
