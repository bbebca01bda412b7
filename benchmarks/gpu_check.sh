#!/usr/bin/env bash
# On a machine with a GPU: builds szmod, runs the GPU tests and compute-sanitizer, and prints the
# benchmark tables. It needs no network, and every stage has a timeout: 585 s in all.
#
# Needs nvcc, about 16 cores, and Python 3.12 or newer with a CUDA build of torch 2.11 or newer,
# numpy, tqdm, setuptools, pybind11, cmake, ninja, filelock, pytest, pytest-benchmark, pytest-xdist
# and scipy. Peers that are not installed are skipped.
set -uo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
export PYTHONPATH="$work_directory/site${PYTHONPATH:+:$PYTHONPATH}" PYTHONSAFEPATH=1 HF_HUB_OFFLINE=1
export SZMOD_CACHE_DIR="$work_directory/szmod" TORCHINDUCTOR_CACHE_DIR="$work_directory/inductor"
export JAX_COMPILATION_CACHE_DIR="$work_directory/jax" JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
failures="$work_directory/failures"

# Prints the stage's output when it ends, as several may run at once.
run_stage() {
  local name=$1 timeout_seconds=$2 start=$SECONDS output status
  shift 2
  # An interrupt, unlike a kill, lets pytest print what it has so far.
  output=$(timeout --signal=INT --kill-after=5 "$timeout_seconds" "$@" 2>&1)
  status=$?
  printf '\n== %s (%s s of at most %s)\n%s\n' "$name" $((SECONDS - start)) "$timeout_seconds" "$output"
  ((status == 0)) || echo "FAILED $name: exit status $status" >>"$failures"
  return "$status"
}

finish() {
  printf '\n== Done in %s s\n' "$SECONDS"
  [[ -e $failures ]] || exit 0
  cat "$failures"
  exit 1
}

run_stage "GPU" 25 "$python" -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU")
print(torch.cuda.get_device_name(), "with torch", torch.__version__)' || finish

CMAKE_ARGS="-DSZMOD_CUDA=ON -DSZMOD_CUDA_ARCHITECTURES=native ${CMAKE_ARGS:-}" \
  run_stage "build" 130 "$python" -m pip install --quiet --no-index --no-build-isolation --no-deps \
  --ignore-requires-python --target "$work_directory/site" . || finish

pytest=("$python" -m pytest -q -p no:cacheprovider --tb=short -W ignore)
kernel_benchmarks=(benchmarks/test_{gpu_steps,gpu_bandwidth,i_simplex}.py --device cuda)
other_benchmarks=(benchmarks/test_{d_fused,e_compiled,g_networks,h_random}.py --device cuda
  -k 'not (quadratic or chain) or 1000 or 4096')

# Tests that take the fixture `device`, `gpu` or `target` have a variant for the GPU.
mapfile -t test_files < <(grep -rlE '^def test_\w+\((device|gpu|target)\b' tests --include 'test_*.py')
OMP_NUM_THREADS=1 run_stage "tests" 110 "${pytest[@]}" -n 14 -k '[cuda' "${test_files[@]}"

# While compute-sanitizer runs, the other cores fill the compilers' caches for the benchmarks.
OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 timeout 130 "${pytest[@]}" -n 10 --benchmark-disable \
  benchmarks/test_gpu_steps.py "${other_benchmarks[@]}" -k 'test_step or 1000 or other_shapes or (test_probe and szmod)' >/dev/null 2>&1 &
# Without torch's caching allocator each tensor is an allocation, whose ends memcheck knows.
# API errors are not counted: libraries provoke some on purpose, and szmod checks its launches.
for tool in memcheck racecheck synccheck; do
  for files in "tests/ext/test_ops.py tests/ext/test_alignment.py tests/compiler/test_cuda_layouts.py" \
    "tests/ext/test_layouts.py tests/core/test_simplex.py"; do
    OMP_NUM_THREADS=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 run_stage "$tool of $files" 130 \
      compute-sanitizer --tool "$tool" --kernel-name kns=szmod_run --error-exitcode 1 \
      --report-api-errors no "${pytest[@]}" -k '[cuda' $files &
  done
done
wait

run_stage "benchmarks of the kernels" 90 "${pytest[@]}" "${kernel_benchmarks[@]}"
run_stage "other benchmarks" 100 "${pytest[@]}" "${other_benchmarks[@]}"
finish
