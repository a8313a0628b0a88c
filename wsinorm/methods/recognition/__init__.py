"""Recognition of an image's stain by one small, calibrated classifier. docs/recognition.md describes it."""
