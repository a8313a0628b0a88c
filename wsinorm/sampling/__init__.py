"""Tissue masks, and compact pixel statistics that merge exactly. Independent of file formats and of methods."""
