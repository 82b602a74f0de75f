#!/usr/bin/env bash
# Streams one answer with curl. The last chunk reports what speculation did.
#
# Usage: bash examples/chat.sh [MODEL]    (by default, the first that is served)
set -euo pipefail

url=${DRAFTLANE_URL:-http://127.0.0.1:${DYN_HTTP_PORT:-8000}}

# The key goes by file, because arguments are visible to everyone on the machine.
api() {
    curl --silent --show-error --fail-with-body --no-buffer "$url$1" "${@:2}" \
        --header @<(echo "${DRAFTLANE_API_KEY:+Authorization: Bearer $DRAFTLANE_API_KEY}")
}

model=${1:-$(api /v1/models | grep -o '"id": *"[^"]*"' | head -n 1 | cut -d '"' -f 4)}

api /v1/chat/completions --header 'Content-Type: application/json' --data @- <<JSON
{
  "model": "$model",
  "messages": [{"role": "user", "content": "Write a poem about why Sakura trees are beautiful."}],
  "max_tokens": 60,
  "stream": true,
  "speculation": {"report": true}
}
JSON
