name: fxpils
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - fenics-dolfinx=0.11
  - mpich
  - petsc4py
  - mpi4py
  - python-gmsh
  - pytorch>=2.6
  - numpy
  - scipy
  - h5py=*=mpi_mpich*
  - matplotlib-base
  - rich
  - tyro
  - psutil
  # Tests and checks
  - pytest
  - pytest-xdist
  - hypothesis
  - meshio
  - mypy
  - ruff
  - pip
  - pip:
      - --editable .
