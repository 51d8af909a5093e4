PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo stack test dev lint chaos bench

$(VENV)/.demo: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Python 3.11 or later is needed: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) -e '.[pydantic-ai]'
	@touch $@

$(VENV)/.test: $(VENV)/.demo
	$(PIP) 'pip>=25.1'
	$(PIP) -e '.[redis,celery,encryption,slack,chat-sdk,pydantic-ai,openai-agents,langgraph]' --group test --group agents --group telemetry
	-$(PIP) --group postgres --group peers --group tasks
	-if command -v mariadb_config >/dev/null; then $(PIP) --group mariadb; fi
	@touch $@

$(VENV)/.dev: $(VENV)/.test
	$(PIP) --group lint --group browser --group rivals
	@touch $@

# The example project, on SQLite. A model, Slack and Celery need their extras.
demo: $(VENV)/$(if $(AGENT_MODEL)$(SLACK_BOT_TOKEN)$(CELERY_BROKER_URL)$(REDIS_URL)$(DATABASE_URL),.test,.demo)
	$(BIN)/python manage.py migrate --verbosity 0
	@$(BIN)/python manage.py demo_admin
	@echo "Chat at http://127.0.0.1:$(PORT)/ and the admin at http://127.0.0.1:$(PORT)/admin/"
	@# The page has a button that kills the server, whose status is then 137.
	@while $(BIN)/python manage.py runserver --noreload 127.0.0.1:$(PORT); status=$$?; [ $$status = 137 ]; do :; done; exit $$status

# The example project as in production: web, worker and beat.
stack: $(VENV)/.test
	@BIN=$(BIN) PORT=$(PORT) exec bash example_project/stack.sh

# The tests mostly wait, so they run in several processes, each with servers of its own.
JOBS ?= $(if $(ARGS)$(TEST_POSTGRES_URL)$(TEST_MARIADB_URL),1,4)
SHARDS = $(addprefix shard-,$(shell seq $(JOBS)))
.PHONY: $(SHARDS)

test: $(VENV)/.test
	-@if command -v npm >/dev/null; then $(MAKE) --silent $(CLIENTS)/node_modules; fi
	@$(MAKE) --no-print-directory --keep-going --jobs $(JOBS) $(SHARDS)

# The tests start hundreds of processes, which should not each compile the package.
$(SHARDS): shard-%:
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -rsfE -p no:cacheprovider --shard $*/$(JOBS) $(ARGS)

# The web chat's real clients, if there is Node.
CLIENTS = tests/web/clients
$(CLIENTS)/node_modules: $(CLIENTS)/package.json
	npm install --prefix $(CLIENTS) --no-package-lock --ignore-scripts --no-audit --no-fund --loglevel error
	@touch $@

dev: $(VENV)/.dev

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	DATABASE_URL=sqlite:///:memory: $(BIN)/python manage.py makemigrations --check --dry-run

# With no ARGS, the tests of volume come first.
chaos: $(VENV)/.test
	$(if $(ARGS),,@$(MAKE) --no-print-directory test JOBS=2 ARGS=--volume)
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(VENV)/.test
	@$(BIN)/python -c 'import sys; sys.version_info < (3, 12) and sys.exit("chat-sdk needs Python 3.12: make bench PYTHON=python3.12 VENV=.venv-bench")'
	$(PIP) --group rivals
	$(BIN)/python -m benchmarks $(ARGS)
