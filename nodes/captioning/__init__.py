"""From a picture to a clean caption."""
