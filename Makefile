PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo serve test lint matrix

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

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.for-demo: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[celery,redis]'
	touch $@

$(VENV)/.for-tests: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@
