"""These benchmarks measure a whole training step, and the switch to generation and back."""
