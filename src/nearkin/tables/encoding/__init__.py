"""From typed columns to vectors."""
