# Each environment is built on first use, and from nothing again when its requirements change.
PYTHON ?= python3
# TensorFlow 2.15 needs Python 3.10 or 3.11.
ESTIMATOR_PYTHON ?= $(PYTHON)
# LeRobot needs 3.12 or newer.
LEROBOT_PYTHON ?= python3.12
OUT ?= runs/bench.json
JOBS ?= 2

MAIN := .venv/.ready
ESTIMATOR := .venv-estimator/.ready
METAWORLD := .venv-metaworld/.ready
ROBOT := .venv-robot/.ready
LOWEST := .venv-lowest/.ready
LEROBOT := .venv-lerobot/.ready
PEERS := .venv-bench/.ready

export T2R_DEFAULT_PYTHON := $(CURDIR)/.venv/bin/python
export T2R_ROBOT_PYTHON := $(CURDIR)/.venv-robot/bin/python

.PHONY: setup demo test test-onednn test-slow test-estimator test-metaworld test-install test-lowest test-lerobot lint docs bench

setup: $(MAIN)

demo: $(MAIN)
	.venv/bin/t2r run pick_place --out runs/pick_place

test: $(MAIN)
	.venv/bin/pytest -q -n $(JOBS) -m "not slow and not estimator and not metaworld and not install"

# TensorFlow chooses its kernels by the CPU, so one machine would otherwise test one set.
test-onednn: $(MAIN)
	TF_ENABLE_ONEDNN_OPTS=1 .venv/bin/pytest -q -m "onednn and not estimator"
	TF_ENABLE_ONEDNN_OPTS=0 .venv/bin/pytest -q -m "onednn and not estimator"

test-slow: $(MAIN) $(ROBOT)
	.venv/bin/pytest -q -n $(JOBS) -m "slow and not estimator and not metaworld"

test-estimator: $(MAIN) $(ESTIMATOR)
	.venv-estimator/bin/pytest -q -n $(JOBS) -m "estimator or both_engines"

test-metaworld: $(METAWORLD)
	.venv-metaworld/bin/pytest -q -n $(JOBS) -m metaworld tests/research

test-install: $(MAIN)
	.venv/bin/pytest -q -m install tests/test_installing.py

# A short test of each extra, on the oldest versions that pyproject.toml allows.
test-lowest: $(LOWEST)
	.venv-lowest/bin/python -m pytest -q tests/test_extras.py tests/data/importers -m "not slow"

test-lerobot: $(MAIN) $(LEROBOT)
	.venv-lerobot/bin/pytest -q integrations/lerobot/tests

# pdoc follows `__all__`, which lists no packages, so each page is named.
# It also stubs out subprocesses, which MuJoCo's search for a GL library needs.
PAGES := $(wildcard tensor2robot/*/__init__.py tensor2robot/research/*/__init__.py)
PAGES := $(subst /,.,$(PAGES:/__init__.py=)) tensor2robot.data.importers
PAGES := $(filter-out %._internal %.bin %.utils,$(PAGES)) tensor2robot.errors tensor2robot.randomness

docs: $(MAIN)
	MUJOCO_GL=disable .venv/bin/pdoc --docformat google --output-directory build/docs tensor2robot $(PAGES)

lint: $(MAIN)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: $(MAIN) $(PEERS)
	.venv/bin/python -m benchmarks --out "$(OUT)" --peers .venv-bench/bin/python $(ONLY)

# The "compat" mode puts the checkout on the path, where type checkers see it too.
EDITABLE := --config-settings editable_mode=compat -e

# The server is tested with openpi's own client, which would take NumPy back to version 1.
$(MAIN): pyproject.toml
	$(PYTHON) -m venv --clear .venv
	.venv/bin/pip install -q $(EDITABLE) ".[lite,lerobot,language,hdf5,zarr,rosbag,video,serve,onnx,pretrained,pusht,test,dev]"
	.venv/bin/pip install -q --no-deps openpi-client==0.1.2
	touch $@

# MuJoCo's oldest supported version is tested here, and its newest in .venv.
$(ESTIMATOR): pyproject.toml
	$(ESTIMATOR_PYTHON) -m venv --clear .venv-estimator
	.venv-estimator/bin/pip install -q $(EDITABLE) ".[estimator,test]" mujoco==3.3.0
	touch $@

# Meta-World pins an older MuJoCo, which this dm_control suits, and needs Python 3.11 or newer.
$(METAWORLD): pyproject.toml
	$(PYTHON) -m venv --clear .venv-metaworld
	.venv-metaworld/bin/pip install -q $(EDITABLE) ".[metaworld,ogbench,test]" dm_control==1.0.28
	touch $@

# Old versions have wheels for Python 3.10 and 3.11 only. pip cannot choose the lowest, and uv can.
$(LOWEST): pyproject.toml
	$(ESTIMATOR_PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install -q uv pytest hypothesis
	.venv-lowest/bin/uv pip install -q --python .venv-lowest/bin/python --resolution lowest-direct \
		-e ".[lite,lerobot,language,hdf5,zarr,rosbag,video,serve,onnx,pretrained]"
	touch $@

$(ROBOT): requirements-robot.txt
	$(PYTHON) -m venv --clear .venv-robot
	.venv-robot/bin/pip install -q -r requirements-robot.txt
	touch $@

$(LEROBOT): requirements-robot.txt integrations/lerobot/pyproject.toml
	$(LEROBOT_PYTHON) -m venv --clear .venv-lerobot
	.venv-lerobot/bin/pip install -q -r requirements-robot.txt -e integrations/lerobot deepdiff pytest \
		"lerobot[pusht]"
	.venv-lerobot/bin/pip install -q --no-deps $(EDITABLE) .
	touch $@

$(PEERS): benchmarks/requirements.txt
	$(PYTHON) -m venv --clear .venv-bench
	.venv-bench/bin/pip install -q -r benchmarks/requirements.txt
	touch $@
