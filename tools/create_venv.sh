#!/usr/bin/env bash
# Create .venv with the Python that .python-version names, or with $PYTHON if that is set.
# A suitable .venv is left untouched, and any other is replaced. Run it from the repository root.
set -euo pipefail

required_version=$(<.python-version)

# Print an interpreter's major.minor version. Fail if it is older than $required_version, or does
# not run, like a pyenv shim for a version that is not selected.
get_version() {
    "$1" -c '
import sys
if sys.version_info < tuple(map(int, sys.argv[1].split("."))):
    sys.exit(1)
print("%d.%d" % sys.version_info[:2])' "$required_version" 2>/dev/null
}

list_candidates() {
    type -aP "python$required_version" python3 python || true
    printf '%s\n' "${PYENV_ROOT:-$HOME/.pyenv}/versions/$required_version"*/bin/python3
    uv python find --system "$required_version" 2>/dev/null || true
}

find_python() {
    local candidate
    while IFS= read -r candidate; do
        # An activated .venv is on PATH, and cannot be the base of its own replacement.
        [[ ${candidate%/*} -ef .venv/bin ]] && continue
        if [[ $(get_version "$candidate") == "$required_version" ]]; then
            echo "$candidate"
            return
        fi
    done < <(list_candidates)
    return 1
}

expected_version=$required_version
if [[ -n ${PYTHON:-} ]] && ! expected_version=$(get_version "$PYTHON"); then
    echo "error: PYTHON=$PYTHON is not a working Python $required_version or later." >&2
    exit 1
fi

if [[ -x .venv/bin/pip ]] && venv_version=$(get_version .venv/bin/python); then
    [[ $venv_version == "$expected_version" ]] && exit
    # An earlier PYTHON= chose a later version, and the installation succeeded.
    [[ -z ${PYTHON:-} && -e .venv/installed ]] && exit
fi

if ! python=${PYTHON:-$(find_python)}; then
    cat >&2 <<MESSAGE
error: Python $required_version was not found. Install it with one of these, and run make again:
    uv python install $required_version
    pyenv install $required_version
Or name an interpreter: make PYTHON=/path/to/python$required_version
MESSAGE
    exit 1
fi

if [[ -e .venv ]]; then
    echo "Replacing .venv, which is not a working Python $expected_version environment."
fi
"$python" -m venv --clear .venv
