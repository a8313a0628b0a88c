"""Inspecting a cohort before it is normalized: every slide is fitted and compared, and none is written."""
