format: jb-book
root: notebooks/reports/introduction
parts:
  - caption: Reward hacking
    chapters:
      - file: notebooks/reports/hacking_method
      - file: notebooks/reports/hacking_published
      - file: notebooks/reports/hacking_directions
      - file: notebooks/reports/hacking_seeds
      - file: notebooks/reports/hacking_controls
      - file: notebooks/reports/hacking_remedies
  - caption: Reward laundering
    chapters:
      - file: notebooks/reports/laundering_method
      - file: notebooks/reports/laundering_published
      - file: notebooks/reports/laundering_pairs
      - file: notebooks/reports/laundering_ties
      - file: notebooks/reports/laundering_phrase
      - file: notebooks/reports/laundering_tokens
      - file: notebooks/reports/laundering_remedies
  - caption: Planning a study
    chapters:
      - file: notebooks/reports/power
      - file: notebooks/reports/speed
  # `offtarget render` adds a reader's further sweeps, grids and studies to this part.
  - caption: Your runs
    chapters:
      - file: notebooks/reports/hacking_yours
      - file: notebooks/reports/laundering_yours
  - caption: Manual
    chapters:
      - file: book/manual/start
      - file: book/manual/running
        sections:
          - file: book/manual/experiments
          - file: book/manual/laundering
          - file: book/manual/grids
      - file: book/manual/audit
        sections:
          - file: book/manual/behaviours
      - file: book/manual/interventions
      - file: book/manual/extending
        sections:
          - file: book/manual/rewards
          - file: book/manual/directions
          - file: book/manual/removal
      - file: book/manual/checkpoints
        sections:
          - file: book/manual/models
          - file: book/manual/published
          - file: book/manual/tinker
      - file: book/manual/sweeps
        sections:
          - file: book/manual/cpu
          - file: book/manual/gpu
      - file: book/manual/sharing
      - file: book/manual/settings
        title: "Look up: settings and formats"
        sections:
          - file: book/manual/formats
          - file: book/manual/grading
          - file: book/manual/haiku
          - file: book/manual/python
          - file: book/manual/contributing
  - caption: Appendix
    chapters:
      - file: notebooks/reports/transcripts
      - file: book/methods
      - file: book/limits
      - file: book/glossary
