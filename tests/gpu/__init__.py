"""Tests on `cuda`: a real GPU if there is one, and otherwise the simulated device."""
