PYTHON ?= python$(shell cat .python-version)
WEIGHTS ?=
BIN := .venv/bin

.PHONY: demo test test-all lint

demo: .venv/.installed
ifeq ($(WEIGHTS),)
	@if $(BIN)/python -c "from models.weights.download import resolve_weights_path; resolve_weights_path('yolov5s.pt')" 2>/dev/null; \
	then $(BIN)/python detect.py --weights yolov5s.pt --source data/images; \
	else echo "The YOLOv5 release cannot be reached, so this demo runs DETR from the model hub."; \
	$(BIN)/python detect.py --weights facebook/detr-resnet-50 --source data/images; fi
else
	$(BIN)/python detect.py --weights "$(WEIGHTS)" --source data/images
endif

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n auto --dist worksteal -m "not slow"

test-all: .venv/.installed-dev
	$(BIN)/python -m pytest -n auto --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

.venv/.installed-dev: pyproject.toml .venv/.installed
	$(BIN)/python -m pip install -e ".[all,dev]"
	touch $@
