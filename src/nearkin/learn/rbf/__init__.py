"""RBF networks and interpolation."""
