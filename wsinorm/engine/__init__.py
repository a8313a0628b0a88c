"""Planning, fitting, block processing and publishing.

`process_slide.write_output` processes one slide, and `cohort.write_cohort` runs it for many.
"""
