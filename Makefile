PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RABBITMQ4 ?= $(CURDIR)/.cache/rabbitmq4

# Tests start many processes, which must not each compile everything anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo serve test lint matrix bench faults

demo: $(VENV)/.for-demo
	$(BIN)/python manage.py demo

serve: $(VENV)/.for-demo
	$(BIN)/python manage.py open_shop
	$(BIN)/python manage.py runserver --noreload $(ADDRESS)

test: lint
	$(BIN)/pytest --numprocesses 4 --dist worksteal

lint: $(VENV)/.for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

matrix: $(BIN)/python
	$(BIN)/python -m pip install --quiet tox tox-uv
	$(BIN)/tox

bench: $(VENV)/.for-tests
	$(BIN)/python -m benchmarks $(ONLY)

# On the machine's RabbitMQ 3, and then on RabbitMQ 4.
faults: $(VENV)/.for-tests | $(RABBITMQ4)
	$(BIN)/python -m benchmarks.soak $(OPTIONS)
	PATH="$(RABBITMQ4)/bin:$$PATH" FLU_TEST_RABBITMQ_SCRIPTS="$(RABBITMQ4)/lib/rabbitmq/sbin" \
		$(BIN)/python -m benchmarks.soak $(OPTIONS)

$(RABBITMQ4):
	micromamba create --yes --quiet --prefix $@ --channel conda-forge 'rabbitmq-server>=4'

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.for-demo: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[celery,redis]'
	touch $@

$(VENV)/.for-tests: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@
