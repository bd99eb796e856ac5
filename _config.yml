title: offtarget
author: The offtarget authors
copyright: "2026"
only_build_toc_files: true
exclude_patterns: [.*, _build, data, examples, out, src, tests, README.md]

execute:
  # A cache is keyed on a notebook's code alone, so it would show stale numbers.
  execute_notebooks: force
  timeout: 300

html:
  home_page_in_navbar: true

latex:
  # Its extension would forbid executing chapters side by side.
  use_jupyterbook_latex: false

parse:
  myst_enable_extensions: [colon_fence, deflist]

sphinx:
  local_extensions:
    building: book
    downloading: book
  config:
    nb_execution_raise_on_error: true
    html_static_path: [book/_static]
    html_css_files: [offtarget.css]
    html_js_files: [contents.js, search.js, tables.js, transcripts.js]
    nb_code_prompt_show: show the code
    nb_code_prompt_hide: hide the code
    myst_heading_anchors: 3
    html_copy_source: false
    html_context:
      default_mode: auto
    html_theme_options:
      use_download_button: false
      navbar_persistent: []
      logo:
        text: offtarget
