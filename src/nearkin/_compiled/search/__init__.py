"""The screens of the neighbour search, and the lists that they collect into."""
