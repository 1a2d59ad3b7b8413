"""All that a model family's text looks like: its template, turns, calls and reasoning."""
