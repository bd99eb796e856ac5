"""Which notebooks a build needs, running them through papermill, and rendering the book."""
