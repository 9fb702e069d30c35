# From the checkout: conda env create -f environment.yml
name: opslib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.15
  - jupyterlab>=4.7
  - mongodb=8.0
  - nodejs>=26
  - pip
  - pip:
      - --editable .
