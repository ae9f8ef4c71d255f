"""Compile ahead of use, for a wheel or a container image, by running small jobs through the public API."""
