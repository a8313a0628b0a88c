"""Color primitives: pure functions on pixel arrays, and lookup tables (LUTs)."""
