"""The version. Outputs of one minor version have the same pixels."""

__version__ = "0.3.0"
