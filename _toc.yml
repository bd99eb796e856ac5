format: jb-book
root: notebooks/reports/introduction
parts:
  - caption: Reward hacking
    chapters:
      - file: notebooks/reports/hacking_method
      - file: notebooks/reports/hacking_published
      - file: notebooks/reports/hacking_directions
      - file: notebooks/reports/hacking_training
      - file: notebooks/reports/hacking_heldout
      - file: notebooks/reports/hacking_seeds
      - file: notebooks/reports/hacking_hiding
      - file: notebooks/reports/hacking_controls
  - caption: Reward laundering
    chapters:
      - file: notebooks/reports/laundering_method
      - file: notebooks/reports/laundering_published
      - file: notebooks/reports/laundering_pairs
      - file: notebooks/reports/laundering_ties
      - file: notebooks/reports/laundering_habit
      - file: notebooks/reports/laundering_curves
      - file: notebooks/reports/laundering_effect
      - file: notebooks/reports/laundering_side_effects
      - file: notebooks/reports/laundering_removal
  - caption: Both studies
    chapters:
      - file: book/methods
      - file: notebooks/reports/transcripts
      - file: notebooks/reports/power
      - file: notebooks/reports/speed
      - file: book/limits
  - caption: Manual
    chapters:
      - file: book/manual/running
      - file: book/manual/grids
      - file: book/manual/extending
      - file: book/manual/checkpoints
      - file: book/manual/models
      - file: book/manual/removal
      - file: book/manual/published
      - file: book/manual/cpu
      - file: book/manual/gpu
      - file: book/manual/sweeps
      - file: book/manual/experiments
      - file: book/manual/settings
      - file: book/manual/grading
      - file: book/manual/laundering
      - file: book/manual/haiku
      - file: book/manual/tinker
      - file: book/manual/formats
      - file: book/manual/python
      - file: book/manual/contributing
