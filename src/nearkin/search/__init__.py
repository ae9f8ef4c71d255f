"""Internal: metrics, and the indexes that find neighbours under them."""
