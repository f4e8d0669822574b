"""Example configs for both hosts, installed as ``stepfuse.configs``."""
