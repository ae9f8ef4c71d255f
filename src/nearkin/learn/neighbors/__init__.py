"""k-NN and Shepard's method: votes, their calibration and their uncertainty."""
