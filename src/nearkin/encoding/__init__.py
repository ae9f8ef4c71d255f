"""The columns of a table as vectors, so that every index and every learner can serve tables."""
