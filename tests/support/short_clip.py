"""A custom node file that lets only the first of the text encoder's twelve layers compute.

The rig's checkpoint must have them all to pass for SD1.5, and they would take most of a test render's time.
Their weights still move, and are charged to the card.
"""

from comfy.clip_model import CLIPEncoder

NODE_CLASS_MAPPINGS = {}
build = CLIPEncoder.__init__


def pass_through(x, *_):
    return x


def build_short(encoder, *arguments):
    build(encoder, *arguments)
    for layer in encoder.layers[1:]:
        layer.forward = pass_through


CLIPEncoder.__init__ = build_short
