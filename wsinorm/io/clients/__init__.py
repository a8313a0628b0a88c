"""Clients for HTTP servers and object stores. `wsinorm.io.storage` selects one for each URL."""
