PYTHON ?= python3
# `make demo` needs only what the product needs, so it has a smaller environment of its own.
RUN := .venv
DEV := .venv-dev

# The native engine is built, linted and tested too on Linux, with OpenSSL's headers and a cargo
# that is new enough. `make test CARGO=` does without it.
LEAST_RUST := $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' native/Cargo.toml)
CARGO := $(shell test "$$(uname)" = Linux && pkg-config --exists openssl 2>/dev/null && \
	rust=$$(cargo --version 2>/dev/null) && \
	printf 'cargo %s\n%s\n' $(LEAST_RUST) "$$rust" | sort -CV && echo cargo)
# Every command has the profile that pip builds, so that the dependencies are compiled only once.
CRATE := --manifest-path native/Cargo.toml --release --locked

.PHONY: install native demo test chaos lint fuzz fuzz-native bench pins clean build-native

install: $(RUN)/installed

native: $(RUN)/native-installed

# The tests take the program from where cargo leaves it, and install it for each balancer that is
# to have it.
build-native:
	$(if $(CARGO),$(CARGO) build $(CRATE),@echo "The native engine needs Linux, cargo $(LEAST_RUST) and libssl-dev, so it is not built.")

demo: $(RUN)/installed
	$(RUN)/bin/stickylb demo $(ARGS)

test: $(DEV)/installed build-native
	$(if $(ARGS),,$(if $(CARGO),$(CARGO) test $(CRATE) --lib --quiet))
	$(DEV)/bin/pytest -n 5 --dist worksteal $(ARGS)

# Needs root, for network namespaces. ARGS='--seeds 7' runs one seed again.
chaos: $(DEV)/installed build-native
	$(DEV)/bin/python -m tests.chaos $(ARGS)

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports
ifneq ($(CARGO),)
	$(CARGO) fmt --manifest-path native/Cargo.toml --check
	$(CARGO) fmt --manifest-path native/fuzz/Cargo.toml --check
	$(CARGO) clippy $(CRATE) --all-targets -- -D warnings
endif

fuzz: $(DEV)/installed
	$(DEV)/bin/pip install --quiet atheris
	$(DEV)/bin/python -m tests.fuzz $(ARGS)

# Needs Rust's nightly toolchain.
fuzz-native: $(DEV)/installed
	cargo fuzz --version || cargo install cargo-fuzz --locked
	$(DEV)/bin/python -m tests.fuzz.native $(ARGS)

bench: $(RUN)/installed $(if $(CARGO),native)
	$(RUN)/bin/python -m bench $(ARGS)

# Needs uv. Add ARGS=--upgrade to move to newer releases.
pins:
	uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate $(ARGS) \
		pyproject.toml -o requirements.txt
	uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate $(ARGS) \
		--extra dev -c requirements.txt pyproject.toml -o requirements-dev.txt

clean:
	rm -rf $(RUN) $(DEV) .venv-releases dist native/target

$(RUN)/native-installed: $(RUN)/installed native/pyproject.toml native/Cargo.toml native/Cargo.lock \
		$(shell find native/src -type f)
	$(RUN)/bin/pip install --quiet --force-reinstall ./native
	touch $@

$(RUN)/installed: requirements.txt pyproject.toml
$(DEV)/installed: requirements-dev.txt pyproject.toml
$(RUN)/installed $(DEV)/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $(filter %.txt,$^) -e .
	touch $@
