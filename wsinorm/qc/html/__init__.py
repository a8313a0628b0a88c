"""The templates and plots of the quality control pages."""
