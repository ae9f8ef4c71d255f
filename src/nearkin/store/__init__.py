"""Internal: the rows that a lazy model holds, and the questions that are put to them."""
