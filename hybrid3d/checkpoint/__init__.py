"""The checkpoint format, saving and export."""
