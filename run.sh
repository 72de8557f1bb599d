#!/usr/bin/env bash
# ./run.sh [RECIPE] [flags]  set up .venv, then hand over to run.py. ./run.sh --help lists the recipes
# ./run.sh test              set up .venv, then linters, type checker and tests
#
# Written for the bash 3.2 of macOS.
set -eo pipefail
root=$(cd "$(dirname "$0")" && pwd)
bin=$root/.venv/bin
python=${SKILLFORGE_PYTHON:-$bin/python} # name your own, and nothing is set up
system_python=${PYTHON:-python3}

fail() {
  echo "error: $*" >&2
  exit 1
}

check_machine() { # warns of a driver, a compiler or headers that will not do
  ! command -v nvidia-smi >/dev/null || "$1" -P "$root/skillforge/machine.py"
}

install_vllm() { # tried once for each requirements.txt, and from wheels only: building them takes hours
  local tried=$root/.venv/tried-vllm
  if [ "$(cat "$tried" 2>/dev/null)" != "$1" ]; then
    "$bin/pip" install --quiet --only-binary :all: -r "$root/requirements.txt" vllm==0.32.0 && return
    echo "$1" >"$tried"
  fi
  echo "warning: vLLM did not install, so sampling uses transformers. To try again, delete $tried" >&2
}

set_up() {
  [ -z "$SKILLFORGE_PYTHON" ] || return 0
  local wanted
  wanted=$(cksum <"$root/requirements.txt")
  if [ "$(cat "$root/.venv/installed" 2>/dev/null)" != "$wanted" ]; then
    "$system_python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
      fail "SkillForge needs Python 3.11 or later: install it, or name it with PYTHON=..."
    check_machine "$system_python"
    echo "Setting up $root/.venv. This happens once."
    "$system_python" -m venv "$root/.venv"
    "$bin/pip" install --quiet "$(grep ^torch== "$root/requirements.txt")"
    "$bin/pip" install --quiet -r "$root/requirements.txt"
    echo "$wanted" >"$root/.venv/installed"
  else
    check_machine "$python"
  fi
  if nvidia-smi -L >/dev/null 2>&1 && [ ! -e "$bin/vllm" ]; then
    install_vllm "$wanted"
  fi
}

if [ "$1" = test ]; then
  set_up
  cd "$root"
  "$bin/ruff" check .
  "$bin/ruff" format --check .
  "$bin/lint-imports"
  "$bin/mypy"
  exec "$python" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "${@:2}"
fi

# The catalogue needs only the standard library, so help comes before the set-up.
for word in "$@"; do
  case $word in
    -h | --help) exec "${SKILLFORGE_PYTHON:-$system_python}" "$root/skillforge/recipes/catalogue.py" ;;
  esac
done

set_up
exec "$python" "$root/run.py" "$@"
