"""Which rank does what: pure arithmetic in `layout`, the running job in `world`."""
