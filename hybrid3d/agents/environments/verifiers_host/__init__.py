"""This folder is a program for the Python that has verifiers, and imports nothing of hybrid3d."""
