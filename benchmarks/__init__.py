"""What the broker costs, each figure beside its floor, interleaved in one run."""
