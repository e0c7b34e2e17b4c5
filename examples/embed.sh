#!/bin/bash
# Embed a corpus on every GPU of this node, or on the CPU. Rerun the command to resume.
#
#   examples/embed.sh MODEL OUTPUT --input corpus.jsonl [FLAGS...]
#
# launch.sh lists the environment variables that set the number of ranks and nodes.
set -euo pipefail

if (($# < 4)); then
    echo "usage: embed.sh MODEL OUTPUT --input FILE... [FLAGS...]" >&2
    exit 2
fi
here=$(dirname "$0")
exec "$here/launch.sh" "$here/../tools/dump_embeddings.py" --load "$1" --output "$2" "${@:3}"
