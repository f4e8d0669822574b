"""All that is particular to Triton: its text, its device functions and its launches."""
