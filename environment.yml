# From the project's root: conda env create -f environment.yml
name: offtarget
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[dev,lab]
