"""This package says which rank does what. `layout` is pure arithmetic; `world` is the live job."""
