"""Tiled inference: tile extraction with color conversion, blending of the output tiles, and postprocessing."""
