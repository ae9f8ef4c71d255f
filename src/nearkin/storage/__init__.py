"""Model files: arrays and JSON in an npz container, with no pickle."""
