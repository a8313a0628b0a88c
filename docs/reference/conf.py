"""Sphinx settings. Build the API reference with `sphinx-build -W docs/reference build/reference`."""

project = "wsinorm"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
autodoc_typehints = "none"  # The docstrings give each type with its shape and unit.
