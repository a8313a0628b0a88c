"""File formats and file systems. Nothing here knows of stains."""
