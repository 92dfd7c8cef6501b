"""The running broker: it feeds the core with events, carries out its effects, and speaks HTTP."""
