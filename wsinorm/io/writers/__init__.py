"""Output formats, pyramid layout, output metadata and the overwrite policy. This package is independent of stains."""
