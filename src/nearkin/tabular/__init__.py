"""The table models, which learn how to compare raw rows and predict from the most similar."""
