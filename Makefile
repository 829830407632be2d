# Every target builds its environment in .conda first, with whichever of these is installed.
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) \
                     $(MAMBA_EXE) $(CONDA_EXE))
ENV := $(CURDIR)/.conda
RUN := "$(CONDA)" run $(if $(filter conda,$(notdir $(CONDA))),--no-capture-output) -p "$(ENV)"

.PHONY: stokes test lint env

stokes: env
	$(RUN) python scripts/stokes.py $(ARGS)

test: env
	OMP_NUM_THREADS=1 $(RUN) python -m pytest -n 2 --dist loadfile $(ARGS)

lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

env: .conda/.built

.conda/.built: environment.yml pyproject.toml
	$(if $(CONDA),,$(error Install micromamba, mamba or conda first: https://conda-forge.org/download))
	rm -rf .conda
	"$(CONDA)" env create --yes --prefix "$(ENV)" --file environment.yml
	touch $@
