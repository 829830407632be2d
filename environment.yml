name: fxpils
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - fenics-dolfinx=0.11
  - mpich
  - petsc4py
  - mpi4py
  - python-gmsh
  - pytorch>=2.9.1
  - numpy>=2.3.2
  - scipy>=1.16.1
  - h5py>=3.15
  - matplotlib-base>=3.10.5
  - meshio>=5.3.5
  - rich>=13
  - tyro>=1
  - psutil>=5.9.4
  - filelock>=3.25
  # Tests and checks
  - pytest
  - pytest-xdist
  - hypothesis
  - mypy
  - ruff
  - pip
  - pip:
      - --editable .
