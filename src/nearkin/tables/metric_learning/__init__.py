"""Learn from the targets who should count as a neighbour."""
