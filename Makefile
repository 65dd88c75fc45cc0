MODEL ?= l2fmamba_x4
BUNDLE ?= build/$(MODEL)
PYTHON ?= python3
JETPACK_PYTHON ?= python3.10
VENV ?= .venv
BIN := $(VENV)/bin

# The extras to install. CUDA is the driver's major version, or empty without an NVIDIA GPU.
CUDA := $(shell $(PYTHON) runtime/gpu.py)
JETSON := $(wildcard /etc/nv_tegra_release)
CU := cu$(if $(filter 12,$(CUDA)),12,13)
CUPY := $(if $(and $(JETSON),$(filter cu12,$(CU))),jetpack6,$(CU))
GPU_EXTRA := $(if $(or $(JETSON),$(filter torch onnxruntime,$(BACKEND))),$(CUPY),tensorrt-$(CU))
GPU_SUFFIX := $(if $(CUDA),+$(GPU_EXTRA))
USER_STAMP := $(VENV)/has-export$(GPU_SUFFIX)
DEVELOPER_STAMP := $(VENV)/has-dev$(or $(GPU_SUFFIX),+dev-no-gpu)

# Each variable becomes the option of the same name, in lower case.
NETWORK_OPTIONS := SCALE INPUT_VIEWS OUTPUT_VIEWS LAYOUT OUTPUT_LAYOUT OUTPUT_KEY DISPARITY_KEY ARGUMENT
BUILD_OPTIONS := WEIGHTS WEIGHTS_KEY PRECISION BACKEND PLUGINS TILE BATCH BUDGET CALIB MEMORY $(NETWORK_OPTIONS)
TRAIN_OPTIONS := WEIGHTS WEIGHTS_KEY PRESET MINUTES PAUSE_AFTER RENDERED TEXTURES OUTPUT DATA VALID
CHECK_OPTIONS := GPU PATIENCE ONLY
OPTIONS := $(BUILD_OPTIONS) $(TRAIN_OPTIONS) $(CHECK_OPTIONS) FRAME
PATH_LISTS := ARGUMENT CALIB DATA VALID

# Values reach the shell unexpanded, through the environment, so that spaces, quotes and dollar signs stay literal.
$(foreach name,$(OPTIONS),$(eval override export LFTRT_$(name) := $$(value $(name))))
export LFTRT_MODEL := $(value MODEL)
# For a user's network, the default bundle is named after the file.
MODEL_NAME := $(basename $(notdir $(lastword $(value MODEL))))
export LFTRT_BUNDLE := $(if $(filter file,$(origin BUNDLE)),build/$(MODEL_NAME),$(value BUNDLE))
unexport $(OPTIONS) MODEL BUNDLE
flag = --$(shell echo $1 | tr A-Z_ a-z-)
append_value = set -- "$$@" $(flag) "$$LFTRT_$1";
# An existing path, which may contain spaces; otherwise a list of paths or a glob pattern.
append_paths = if [ -e "$$LFTRT_$1" ]; then $(append_value) else set -- "$$@" $(flag) $$LFTRT_$1; fi;
option = $(if $(value $1),$(if $(filter $1,$(PATH_LISTS)),$(append_paths),$(append_value)))
# Appends the options for the variables named in $1 to the shell's "$@".
options = $(foreach name,$1,$(call option,$(name)))
overwrite = $(if $(filter 1,$(OVERWRITE)),--overwrite)

.PHONY: engine export plugin-library profile train gpu-check test test-torch-backend test-jetpack lint

# Runs the subcommand $1 with BUILD_OPTIONS and the options named in $2.
build = $(call options,$(BUILD_OPTIONS) $2) $(BIN)/lftrt $1 "$$LFTRT_MODEL" -o "$$LFTRT_BUNDLE" "$$@" $(overwrite)
explicit_build_options = $(filter command,$(foreach name,$(BUILD_OPTIONS),$(origin $(name))))

engine: $(USER_STAMP)
	@$(call build,engine,FRAME)

export: $(VENV)/has-export$(if $(CUDA),+$(CUPY))
	@$(call build,export,FRAME GPU)

# This target needs no PyTorch. On a Jetson, the extra keeps NumPy at the major version that JetPack needs.
plugin-library: $(VENV)/has-$(if $(JETSON),$(CUPY),runtime)
	@$(BIN)/lftrt plugin-library -o build/liblftrt_plugins.so $(overwrite)

train: $(USER_STAMP)
	@$(call options,$(TRAIN_OPTIONS)) $(BIN)/lftrt train "$$LFTRT_MODEL" "$$@" $(overwrite)

# This target never replaces a bundle: the command line may omit the bundle's weights and calibration data.
profile: $(USER_STAMP)
	@$(if $(explicit_build_options),,[ ! -e "$$LFTRT_BUNDLE/manifest.json" ] || exit 0;) $(call build,engine) --no-replace
	@$(call options,FRAME) $(BIN)/lftrt profile "$$LFTRT_BUNDLE" "$$@"

# The software GPU belongs to the tests, so it has its own entry point.
CHECK_MODULE := $(if $(filter software,$(value GPU)),tests.support.software_gpu,benchmarks).gpu_check

# This target installs nothing, so that it runs offline: in $(VENV) if that exists, otherwise with $(PYTHON).
gpu-check:
	@$(call options,$(CHECK_OPTIONS)) $(or $(wildcard $(BIN)/python),$(PYTHON)) -m $(CHECK_MODULE) "$$@"

test: $(DEVELOPER_STAMP)
	$(BIN)/pytest -n $(if $(CUDA),0,auto) --dist worksteal

# PyTorch for CUDA takes 5 GB, so it has a separate environment.
test-torch-backend:
	$(MAKE) VENV=$(VENV)-null-driver $(VENV)-null-driver/has-dev-null-driver
	$(VENV)-null-driver/bin/pytest -m null_driver

# JetPack 6's Python, NumPy and CuPy, which the tests run in subprocesses.
test-jetpack: $(DEVELOPER_STAMP)
	$(MAKE) PYTHON=$(JETPACK_PYTHON) VENV=$(VENV)-jetpack $(VENV)-jetpack/has-jetpack6
	JETPACK_VENV=$(VENV)-jetpack $(BIN)/pytest -m jetpack

lint: $(DEVELOPER_STAMP)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

PYTHON_VERSION_ERROR := TensorRT and ONNX Runtime have no build for this Python yet; add PYTHON=python3.14

# JetPack supplies TensorRT to the system's Python.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info >= (3, 15) and "$(PYTHON_VERSION_ERROR)")'
	$(PYTHON) -m venv $(if $(JETSON),--system-site-packages) $(VENV)

# All extras go into one command, so that pip picks a PyTorch for the same CUDA as CuPy's.
comma := ,
extras = $(if $(filter-out runtime,$*),[$(subst +,$(comma),$*)])
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	@echo "Installing lftrt$(extras) into $(VENV); the first time takes a few minutes"
	@$(BIN)/pip install --quiet --editable '.$(extras)'
	@touch $@
