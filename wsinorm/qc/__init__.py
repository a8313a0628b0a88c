"""Quality control: inspecting a cohort, reporting on outputs, and viewing slides."""
