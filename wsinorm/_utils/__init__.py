"""Internal utilities that do not depend on slides or stains."""
