#!/bin/sh
# A real pool of two nodes on loopback. Two homes on one host act as two machines.
set -eu
examples=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
cd "$scratch"
export ROTA_HOME="$scratch/first"
trap 'ROTA_HOME="$scratch/second" rota down --kill 2>/dev/null; rota down --kill 2>/dev/null; rm -rf "$scratch"' EXIT

step() { printf '\n== %s\n' "$1"; }
show() { printf '$ %s\n' "$*" >&2; "$@"; }

step "Start a pool, and join a second machine over TLS"
show rota up --listen 127.0.0.1:0 --name first --cpus 2
token=$(show rota invite)
echo '$ rota join TOKEN --name second --cpus 2' >&2
ROTA_HOME="$scratch/second" rota join "$token" --name second --cpus 2
show rota nodes

step "Run a command on the other machine"
show rota run --host second -- printenv ROTA_NODE

step "Queue more than fits, and ask why a job waits"
sweep=$(show rota submit --name sweep --array 1-12 --time 10s -- sh -c 'sleep 1; echo task $ROTA_TASK_ID on $ROTA_NODE')
wide=$(show rota submit --name wide --cpus 2 --time 10s -- true)
show rota queue
show rota why "$wide"

step "Kill the server in the middle of that, and start it again"
show kill -9 "$(rota status --json | python -c 'import json, sys; print(json.load(sys.stdin)["server"]["pid"])')"
show rota up
show rota wait "$sweep" "$wide"
show rota logs "$sweep"

step "Run a file of jobs that depend on each other"
cp "$examples/pipeline.toml" .
report=$(show rota submit pipeline.toml | tail -n 1)
show rota logs -f "$report"
show rota history
