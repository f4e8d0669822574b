"""All that is particular to Triton: its tiles, its text and its launches."""
