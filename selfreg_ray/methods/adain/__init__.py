"""Unpooled AdaIN (Hyun et al., 2021): a decoder that redraws an image in any style."""
