"""Runs update rules. Knows no algorithm and no host; docs/design.md gives the tour."""
