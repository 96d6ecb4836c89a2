#!/bin/sh
# Takes part in collectives over HTTP, with nothing but sh and curl (7.76 or later).
#
#     paceline run -n 3 -- sh examples/curl.sh
set -eu
: "${PACELINE_SOCKET:?start this script with paceline run}"

# call 'NAME?ARGUMENTS' [BODY] prints the result. If the call fails, it prints why and returns 1.
call() {
    if reply=$(curl --silent --show-error --fail-with-body --unix-socket "$PACELINE_SOCKET" \
        --data "${2-}" "http://paceline/v1/groups/world/$1"); then
        printf '%s\n' "$reply"
    else
        printf '%s\n' "$reply" >&2
        return 1
    fi
}

sum=$(call 'allreduce?op=sum' "[1, $RANK, 0.5]")
echo "rank $RANK allreduce $sum"

squares=$(call 'allgather?dtype=int64' "[$((RANK * RANK))]")
echo "rank $RANK allgather $squares"

# Only the root sends a body. The other ranks learn the type and the shape from the reply.
if [ "$RANK" -eq 0 ]; then
    settings=$(call 'broadcast?root=0&dtype=int32' '[[1, 2], [3, 4]]')
else
    settings=$(call 'broadcast?root=0')
fi
echo "rank $RANK broadcast $settings"

# Each rank passes a number to the next rank in a ring.
after=$(((RANK + 1) % WORLD_SIZE))
before=$(((RANK + WORLD_SIZE - 1) % WORLD_SIZE))
passed=$(call "sendrecv?dst=$after&src=$before&dtype=int64" "[$((100 + RANK))]")
echo "rank $RANK sendrecv $passed"

call barrier >/dev/null
