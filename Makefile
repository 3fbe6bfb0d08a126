PYTHON ?= python3
# `make test FLOORS=1` runs on the lowest versions that setup.cfg allows, in an environment of its own.
VENV ?= $(if $(FLOORS),.cache/floors,.venv)
BIN := $(VENV)/bin
RABBITMQ4 ?= $(CURDIR)/.cache/rabbitmq4
MYSQL8 ?= $(CURDIR)/.cache/mysql8
PGVECTOR ?= $(CURDIR)/.cache/pgvector
ECOSYSTEM ?= .cache/ecosystem
PROJECTS ?= $(patsubst tests/ecosystem/%/settings.py,%,$(wildcard tests/ecosystem/*/settings.py))

# Tests start many processes, which must not each compile everything anew.
unexport PYTHONDONTWRITEBYTECODE

.DELETE_ON_ERROR:
.PHONY: demo serve test slow sabotage lint matrix ecosystem mysql bench faults faults-database faults-rabbitmq3 faults-rabbitmq4

demo: $(VENV)/.for-demo
	$(BIN)/python manage.py demo

serve: $(VENV)/.for-demo
	$(BIN)/python manage.py open_shop
	$(BIN)/python manage.py serve $(ADDRESS)

test: lint
	$(BIN)/pytest --numprocesses 4 --dist worksteal

slow: $(VENV)/.for-tests
	$(BIN)/pytest --numprocesses 4 --dist worksteal -m soak --ignore tests/faults/test_soak.py
	$(BIN)/pytest -m soak tests/faults/test_soak.py # Side by side, soaks can time out on two busy cores.

sabotage: $(VENV)/.for-tests
	$(BIN)/pytest --numprocesses 2 -m sabotage

lint: $(VENV)/.for-tests
	$(if $(FLOORS),$(BIN)/python .ci/floors.py check)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

matrix: $(BIN)/python
	$(BIN)/python -m pip install --quiet tox tox-uv
	$(BIN)/tox

# Each folder is a Django project of its own, since some of these packages patch Django for the whole process.
ecosystem: $(ECOSYSTEM)/.installed | $(PGVECTOR)
	printf '%s\n' $(PROJECTS) | PATH="$(PGVECTOR)/bin:$$PATH" xargs -P 3 -I % \
		$(ECOSYSTEM)/bin/pytest --quiet --ds tests.ecosystem.%.settings tests/ecosystem/% $(OPTIONS)

# With MySQL 8 in MariaDB's place, so the tests named after MariaDB run on it.
mysql: $(VENV)/.for-tests | $(MYSQL8)
	PATH="$(MYSQL8)/bin:$$PATH" $(BIN)/python -m tests.support.private_mysql \
		$(BIN)/pytest tests/capture $(wildcard tests/transparency) -k 'not postgresql and not sqlite' $(OPTIONS)

bench: $(VENV)/.for-tests
	$(BIN)/python -m benchmarks $(ONLY)

faults: faults-database faults-rabbitmq3 faults-rabbitmq4

faults-database: $(VENV)/.for-tests
	$(BIN)/python -u -m benchmarks.soak --broker database $(or $(OPTIONS),--switch rolling --rewrite)

# Debian's RabbitMQ is version 3.
faults-rabbitmq3: $(VENV)/.for-tests
	$(BIN)/python -u -m benchmarks.soak $(OPTIONS)

faults-rabbitmq4: $(VENV)/.for-tests | $(RABBITMQ4)
	PATH="$(RABBITMQ4)/bin:$$PATH" FLU_TEST_RABBITMQ_SCRIPTS="$(RABBITMQ4)/lib/rabbitmq/sbin" \
		$(BIN)/python -u -m benchmarks.soak $(OPTIONS)

$(RABBITMQ4):
	micromamba create --yes --quiet --prefix $@ --channel conda-forge 'rabbitmq-server>=4'

$(MYSQL8):
	micromamba create --yes --quiet --prefix $@ --channel conda-forge 'mysql-server>=8,<9'

$(PGVECTOR):
	micromamba create --yes --quiet --prefix $@ --channel conda-forge postgresql pgvector

$(ECOSYSTEM)/.installed: setup.cfg
	$(PYTHON) -m venv $(ECOSYSTEM)
	$(ECOSYSTEM)/bin/python -m pip install --quiet --editable '.[test,ecosystem]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.for-demo: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[celery,redis]'
	touch $@

$(VENV)/.for-tests: setup.cfg $(if $(FLOORS),$(VENV)/floors.txt) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]' $(if $(FLOORS),--requirement $(VENV)/floors.txt)
	touch $@

$(VENV)/floors.txt: setup.cfg .ci/floors.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet packaging
	$(BIN)/python .ci/floors.py pins > $@
