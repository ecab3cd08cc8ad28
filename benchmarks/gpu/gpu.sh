#!/usr/bin/env bash
# Tests and times the NCCL backend and cuBLAS on a real GPU. Nothing is skipped: whatever is missing is a failure.
#
#   benchmarks/gpu/gpu.sh build [DIR]         where Go is: fills DIR (bin/gpu) with all that "run" needs
#   DIR/gpu.sh run [check] [train] [time]     where a GPU and PyTorch are; Go and a network are not needed
#
# RANKS is the number of ranks besides one (one a GPU, and at least 2), PYTHON the interpreter that has PyTorch, and
# OUT the folder for logs and timings.md. REHEARSAL=1 is for the test double: small sizes, and PyTorch on the CPU.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

fail() {
  echo "FAIL: $*" >&2
  exit 1
}

build() {
  local target=${1:-$here/../../bin/gpu}
  mkdir -p "$target"
  CGO_ENABLED=0 GOOS=linux go -C "$here/../.." build -ldflags='-s -w' -o "$work/" ./benchmarks ./cmd/lockstep ./examples/fashion
  tar -C "$work" -czf "$target/programs.tar.gz" benchmarks lockstep fashion
  cp "$here/gpu.sh" "$here/pytorch.py" "$target"
  du -sh "$target"
}

# wheel_library NAME prints the path of one of the libraries that come with PyTorch's wheels, if it has them.
wheel_library() {
  "$python" -c '
import importlib.util, pathlib, sys
spec = importlib.util.find_spec("nvidia")
folders = spec.submodule_search_locations if spec else []
print(max((path for folder in folders for path in pathlib.Path(folder).rglob(sys.argv[1])), default=""))' "$1"
}

prepare() {
  tar -C "$work" -xzf "$here/programs.tar.gz" --no-same-owner || fail "run the copy of this script that \"build\" made"
  python=${PYTHON:-python3} out=${OUT:-$here/results}
  mkdir -p "$out"
  LOCKSTEP_NCCL_LIBRARY=${LOCKSTEP_NCCL_LIBRARY:-$(wheel_library libnccl.so.2)}
  LOCKSTEP_CUBLAS_LIBRARY=${LOCKSTEP_CUBLAS_LIBRARY:-$(wheel_library 'libcublas.so.[0-9][0-9]')}
  export LOCKSTEP_NCCL_LIBRARY LOCKSTEP_CUBLAS_LIBRARY LOCKSTEP_TIMEOUT=${LOCKSTEP_TIMEOUT:-2m}
  export NCCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo NCCL_DEBUG=${NCCL_DEBUG:-WARN}
  machine=$("$work/benchmarks" worker 1 nccl gpu-describe) || fail "NCCL does not start here"
  machine=$(grep '^GPUs: ' <<<"$machine")
  echo "$machine"
  read -r _ gpus _ <<<"$machine"
  several=${RANKS:-$((gpus > 2 ? gpus : 2))}
}

# job RANKS PROGRAM... runs one job and logs it. NCCL refuses two ranks on one GPU unless it believes them to be on
# different hosts; they then talk over loopback and take turns on the GPU.
job() {
  local ranks=$1 wrapper=()
  shift
  if ((ranks > gpus)); then
    # shellcheck disable=SC2016 # each rank expands it
    wrapper=(sh -c 'NCCL_HOSTID=rank$RANK NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 exec "$@"' sh)
  fi
  echo "== $ranks rank(s): ${*##*/}" | tee -a "$out/log" >&2
  timeout -k 40 500 "$work/lockstep" run -n "$ranks" "${wrapper[@]}" "$@" 2>&1 | tee -a "$out/log" "$work/output" >&2 ||
    fail "${*##*/} on $ranks rank(s)"
}

# printed PATTERN writes the matching lines that jobs have printed since the last call, and fails if there are none.
printed() {
  sed -E 's/^\[rank [0-9]+\] //' "$work/output" >"$work/previous"
  rm "$work/output"
  grep -E "$1" "$work/previous" || fail "no line like '$1' was printed"
}

step_check() {
  for ranks in 1 "$several"; do
    job "$ranks" "$work/benchmarks" worker "$ranks" nccl gpu-check
    printed '^ok: cuBLAS' >/dev/null
  done
}

# accuracy RANKS FLAGS... trains the example.
accuracy() {
  job "$1" "$work/fashion" -epochs "$epochs" "${@:2}"
  printed '^test accuracy: ' | cut -d' ' -f3
  ! grep 'matrix products .* CPU' "$work/previous" >&2 || fail "cuBLAS gave up"
}

step_train() {
  local want got
  want=$(accuracy 1 -backend auto)
  for variant in "1 allreduce cuda-always" "$several allreduce cuda-always" "$several fp16 cuda"; do
    read -r ranks hook blas <<<"$variant"
    got=$(accuracy "$ranks" -backend nccl -hook "$hook" -blas "$blas")
    # The weights and the order of the data are seeded, so only rounding tells the runs apart.
    awk -v got="$got" -v want="$want" 'BEGIN { exit !(got >= 0.5 && got >= want - 0.02) }' ||
      fail "the accuracy over NCCL is $got, but $want on the CPU"
  done
}

step_time() {
  local figure='^[a-z-]+-[0-9]+ [0-9.]+$' note
  printf '%s\n\n| Ranks | Case | Lockstep (µs) | PyTorch (µs) | Ratio |\n|---|---|---|---|---|\n' "$machine" >"$out/timings.md"
  for ranks in 1 "$several"; do
    job "$ranks" "$work/benchmarks" worker "$ranks" nccl gpu-time "${sizes[@]}"
    printed "$figure" >"$work/ours"
    job "$ranks" "$python" "$here/pytorch.py" "$torch_device" "$(mktemp -u -p "$work")" "${sizes[@]}"
    printed "$figure" >"$work/theirs"
    note=$( ((ranks <= gpus)) || echo ", sharing a GPU")
    paste "$work/ours" "$work/theirs" | awk -v ranks="$ranks$note" '
      $1 != $3 { exit 1 }
      { printf "| %s | %s | %.1f | %.1f | %.2f |\n", ranks, $1, $2, $4, $2 / $4 }' >>"$out/timings.md" ||
      fail "the two sides timed different cases"
  done
  cat "$out/timings.md"
}

run() {
  (($#)) || set -- check train time
  for step; do
    [[ $step =~ ^(check|train|time)$ ]] || fail "there is no step '$step'"
  done
  local verdict=PASS
  epochs=4 torch_device=cuda sizes=(30 1024 8 65536 1048576 26214400 104857600) # runs, width, bytes...
  if [[ -n ${REHEARSAL:-} ]]; then
    epochs=1 torch_device=cpu sizes=(2 64 8 65536) verdict="PASS, as a rehearsal that says nothing about a GPU"
  fi
  prepare
  for step; do
    "step_$step"
  done
  echo "$verdict: $*"
}

shopt -s inherit_errexit
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
case ${1:-} in
  build | run) "$@" ;;
  *) fail "usage: gpu.sh build [DIR] | gpu.sh run [check] [train] [time]" ;;
esac
