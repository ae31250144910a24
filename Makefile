# Needs only Python 3.11+. Everything is installed into .venv and .tools, which git ignores.
PYTHON ?= python3
ARGS ?=
BUILDER ?= docker
IMAGE ?= ridealong:$(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
SOAK_TESTS ?= tests/soak tests/simulation tests/snapshots/history/test_fuzz.py \
	tests/snapshots/save/test_native_properties.py tests/snapshots/save/test_renames.py \
	tests/initrestore/test_random_histories.py \
	tests/root/csi/test_apps.py tests/root/csi/test_written_ranges.py

RUN = PATH="$$PWD/.tools/bin:$$PWD/.venv/bin:$$PATH"
COMPILE = .venv/bin/uv pip compile --quiet --universal --python-version 3.11 --no-header $(ARGS)

.PHONY: help demo image test root-test release-test cluster-test cluster-bench soak bench lint lock

help:
	@echo "make demo          show a volume surviving a move, a crash and a stale owner"
	@echo "make image         build the container image; set IMAGE, BASE or BUILDER=podman"
	@echo "make test          run the tests; pass more to pytest with ARGS='-k probe'"
	@echo "make root-test     run the tests that need root, but no cluster"
	@echo "make release-test  run earlier releases, from git's history, on what this one writes"
	@echo "make cluster-test  run the tests that need a real Kubernetes; as root"
	@echo "make cluster-bench measure the controller, a claim's start, failover and migrate"
	@echo "make soak          run real apps, simulated schedules and faults at full length; as root"
	@echo "make bench         measure beside restic and Litestream; ARGS=speed for one part"
	@echo "make lint          check style, types and the layering of imports"
	@echo "make lock          pin the dependencies again; move them on with ARGS=--upgrade"

demo:
	@$(PYTHON) scripts/environment.py run
	@$(RUN) ridealong demo $(ARGS)

image:
	$(BUILDER) build $(if $(BASE),--build-arg BASE=$(BASE)) --tag $(IMAGE) $(ARGS) .

test:
	@$(PYTHON) scripts/environment.py run test
	@.venv/bin/python scripts/tools.py restic minio azurite-blob git promtool helm rsync rclone jq sqlite3
	$(RUN) pytest -n 3 --dist worksteal $(ARGS)

root-test:
	@$(PYTHON) scripts/environment.py run test
	@.venv/bin/python scripts/tools.py restic minio git mkfs.xfs mkfs.ext4 prometheus
	$(RUN) pytest -n 2 -o norecursedirs= tests/root $(ARGS)

release-test:
	@$(PYTHON) scripts/environment.py run test
	@.venv/bin/python scripts/tools.py restic git
	$(RUN) pytest -n 2 -o norecursedirs= tests/releases $(ARGS)

cluster-test:
	@$(PYTHON) scripts/environment.py run test
	@.venv/bin/python scripts/tools.py restic helm gitea jq
	.venv/bin/python -m tests.cluster.harness test $(ARGS)

cluster-bench:
	@$(PYTHON) scripts/environment.py run test
	@.venv/bin/python scripts/tools.py helm
	@.venv/bin/python -m tests.cluster.harness bench $(ARGS)

soak:
	@$(PYTHON) scripts/environment.py run test
	@.venv/bin/python scripts/tools.py restic minio git redis-server pg_amcheck gitea mariadbd mkfs.ext4
	SOAK=1 SCHEDULES=10000 FUZZ_ROUNDS=20000 SEEDS=100 COMMITS=10000 \
		$(RUN) pytest -n 2 -rP --timeout=7200 $(SOAK_TESTS) $(ARGS)

bench:
	@$(PYTHON) scripts/environment.py run test
	@.venv/bin/python scripts/tools.py restic minio litestream pg_amcheck mkfs.ext4
	@$(RUN) python -m benchmarks $(ARGS)

lint:
	@$(PYTHON) scripts/environment.py run test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

lock:
	@$(PYTHON) scripts/environment.py lock
	$(COMPILE) pyproject.toml requirements/run.in -o requirements/run.txt
	$(COMPILE) requirements/test.in -o requirements/test.txt
	$(COMPILE) requirements/lock.in -o requirements/lock.txt
