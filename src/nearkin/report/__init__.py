"""One self-contained web page on how well a model predicts a table, and why."""
