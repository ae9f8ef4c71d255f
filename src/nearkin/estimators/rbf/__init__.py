"""RBF networks and the RBF interpolant."""
