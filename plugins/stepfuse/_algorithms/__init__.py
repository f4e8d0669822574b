"""Each algorithm: its options, its state and its maths."""
