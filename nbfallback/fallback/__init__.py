"""Falling back from one model to the next. Nothing here knows the journal."""
