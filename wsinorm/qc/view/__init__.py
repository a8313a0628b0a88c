"""A viewer of whole slides, before and after, which serves a browser on this machine and writes nothing."""
