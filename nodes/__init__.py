"""One file a node."""

CATEGORY = "VRAM Broker"
