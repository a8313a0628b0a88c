"""Transforms of a slide's pixels: normalization, stain separation and background clearing."""
