PYTHON ?= python3
VENV ?= .venv
# Installed only if PYTHON has no torch already.
TORCH ?= torch==2.13.0
# Multi30k, for `make quality`.
DATA ?= ../shared/data/multi30k
BIN = $(VENV)/bin

.PHONY: install demo demo-images test test-thorough test-kernels lint bench memory soak gpu-report quality

install: $(VENV)/dev.done

demo: $(VENV)/fairseq.done
	$(BIN)/stepfuse demo $(ARGS)

demo-images: $(VENV)/images.done
	$(BIN)/stepfuse demo --images $(ARGS)

# Two workers share the cores, so torch's threads must sleep instead of spinning.
test: install
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-thorough test-kernels:
	$(MAKE) test ARGS="-m thorough $(ARGS)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=plugins $(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/python benchmarks/step_time.py $(ARGS)

memory: install
	$(BIN)/python benchmarks/peak_memory.py $(ARGS)

soak: install
	$(BIN)/python benchmarks/soak.py $(ARGS)

# Installs nothing, so it works offline. PEERS is a folder with the published optimizers in it.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_report.py $(if $(PEERS),--peers $(PEERS)) $(ARGS)

quality: $(VENV)/quality.done
	PYTHONPATH=benchmarks $(BIN)/python -m quality --data '$(DATA)' $(ARGS)

# --system-site-packages would miss a torch in an active virtual environment, so its folder is linked.
$(VENV)/torch.done:
	$(PYTHON) -m venv $(VENV)
	$(PYTHON) -c 'import importlib.util as u, pathlib; s = u.find_spec("torch"); s and print(pathlib.Path(s.origin).parents[1])' \
		> "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/existing-torch.pth"
	$(BIN)/python -c 'import torch' 2> /dev/null || $(BIN)/python -m pip install --quiet '$(TORCH)'
	touch $@

$(VENV)/fairseq.done: $(VENV)/torch.done setup.cfg plugins/stepfuse/_tools/fairseq_hook.py
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --editable '.[cpu]'
	$(BIN)/stepfuse setup fairseq
	touch $@

$(VENV)/images.done: $(VENV)/torch.done setup.cfg
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --editable '.[cpu,images]'
	touch $@

$(VENV)/quality.done: $(VENV)/fairseq.done
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --editable '.[images,quality]'
	touch $@

# timm's optimizers are baselines, and need none of its dependencies.
$(VENV)/dev.done: $(VENV)/fairseq.done
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --editable '.[dev,images]'
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --no-deps timm==1.0.32
	touch $@
