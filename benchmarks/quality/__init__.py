"""Trains every optimizer on three small real tasks, beside a tuned AdamW."""
