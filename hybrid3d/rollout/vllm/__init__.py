"""Runs vLLM's engine on lent memory. It extends vLLM's private classes: read it on an upgrade."""
