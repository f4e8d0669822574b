"""Reads, reviews and rewrites Kohya's configs, without Kohya or a model."""
