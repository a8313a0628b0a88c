"""The report: one HTML page that shows outputs before and after, from their metadata and their own pixels."""
