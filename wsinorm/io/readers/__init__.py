"""Readers: every input format as a Slide."""
