"""Self-contained web pages: what all of them share, and the page for one answer."""
