"""The broker's decisions. Nothing here does I/O or reads a clock: `arbiter.Arbiter` is the way in."""
