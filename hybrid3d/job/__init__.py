"""A config resolved into layouts and budgets, and checked, without torch."""
