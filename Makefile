PYTHON ?= python3
# `make demo` needs only what the product needs, so it has a smaller environment of its own.
RUN := .venv
DEV := .venv-dev

.PHONY: install demo test chaos lint fuzz bench pins clean

install: $(RUN)/installed

demo: $(RUN)/installed
	$(RUN)/bin/stickylb demo $(ARGS)

test: $(DEV)/installed
	$(DEV)/bin/pytest -n 4 $(ARGS)

# Needs root, for network namespaces. ARGS='--seeds 7' runs one seed again.
chaos: $(DEV)/installed
	$(DEV)/bin/python -m tests.chaos $(ARGS)

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

fuzz: $(DEV)/installed
	$(DEV)/bin/pip install --quiet atheris
	$(DEV)/bin/python -m tests.fuzz $(ARGS)

bench: $(RUN)/installed
	$(RUN)/bin/python -m bench $(ARGS)

# Needs uv. Add ARGS=--upgrade to move to newer releases.
pins:
	uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate $(ARGS) \
		pyproject.toml -o requirements.txt
	uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate $(ARGS) \
		--extra dev -c requirements.txt pyproject.toml -o requirements-dev.txt

clean:
	rm -rf $(RUN) $(DEV) .venv-releases dist

$(RUN)/installed: requirements.txt pyproject.toml
$(DEV)/installed: requirements-dev.txt pyproject.toml
$(RUN)/installed $(DEV)/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $(filter %.txt,$^) -e .
	touch $@
