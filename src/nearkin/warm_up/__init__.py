"""Compile the hot loops ahead of their use, for a wheel or a container image, by running small example jobs."""
