import shutil
import subprocess
import sys

import pytest
import torch
from disassembly import MAX_STACK_BYTES, read_stack_sizes
from helpers import assert_close, f64

import szmod
from szmod._compiler.runtime import build
from szmod._compiler.tracing.recorder import record_tape

SCRIPT = """
import torch, szmod
jacobian = szmod.jacobian(szmod.compile(lambda x: x.square().sum()), torch.ones(3), central=True)
assert (jacobian - 2).abs().max() < 1e-3
"""

QUADRATIC_SOURCE = """
template <class T>
struct Custom {
  using Scalar = T;
  static constexpr int kObjectives = 2;
  const T* centers;
  int64_t size;

  static Custom make(const szmod::ops::Constants<T>& constants, int64_t size, int64_t width) {
    szmod::ops::check_range("width", width, size, size);
    return {constants.get(0, 2 * size), size};
  }
  SZMOD_INLINE int64_t point_cache_size() const { return 0; }
  SZMOD_INLINE int64_t sample_cache_size() const { return size; }
  SZMOD_INLINE int64_t probe_cost() const { return 8; }
  SZMOD_KERNEL void prepare(const szmod::Team&, const T*, T*) const {}
  SZMOD_KERNEL void observe(const szmod::Team& team, szmod::Site<T> site,
                            szmod::Batch<T> batch) const {
    batch.write_mean(team, site.sample_cache);
  }
  SZMOD_INLINE szmod::Vec<T, 2> terms(szmod::Site<T> site, int64_t j, T x) const {
    const T a = x - site.sample_cache[j] - centers[j], b = x - centers[size + j];
    return {a * a, b * b};
  }
  SZMOD_KERNEL szmod::Vec<T, 2> values(const szmod::Team& team, szmod::Site<T> site) const {
    const auto sums = team.sum<T, 2>(size, [&](int64_t j) { return terms(site, j, site.x[j]); });
    return {T(sums[0]), T(sums[1])};
  }
  SZMOD_INLINE szmod::Vec<T, 2> change(szmod::Site<T> site, int64_t j, T perturbed) const {
    const auto after = terms(site, j, perturbed), before = terms(site, j, site.x[j]);
    return {after[0] - before[0], after[1] - before[1]};
  }
};
"""
SOURCES = {
    "szmod::Team": QUADRATIC_SOURCE,
    "auto": QUADRATIC_SOURCE.replace("szmod::Team", "auto").replace(
        "team.sum", "team.template sum"
    ),
}


def test_concurrent_processes_build_library_once(tmp_path, monkeypatch):
    counting_compiler = tmp_path / "counting compiler"
    counting_compiler.write_text(f'#!/bin/sh\necho >> "{tmp_path}/builds"\nexec c++ "$@"\n')
    counting_compiler.chmod(0o755)
    monkeypatch.setenv("CXX", f"'{counting_compiler}'")
    monkeypatch.setenv("SZMOD_CACHE_DIR", str(tmp_path / "a cache"))
    processes = [subprocess.Popen([sys.executable, "-c", SCRIPT]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert (tmp_path / "builds").read_text() == "\n"


def test_cached_program_imports_no_planner_or_generator():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
    script = f"{SCRIPT}import sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    prefixes = tuple(f"szmod._compiler.{name}" for name in ("ir", "lowering", "codegen."))
    assert [name for name in modules if name.startswith(prefixes)] == [
        "szmod._compiler.codegen.plan"
    ]


def test_failed_build_leaves_only_source_in_cache(tmp_path, monkeypatch):
    compiler = tmp_path / "failing_compiler"
    compiler.write_text('#!/bin/sh\nfor output; do :; done\necho truncated > "$output"\nexit 1\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("SZMOD_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(szmod.CompileError, match="could not build"):
        szmod.CppObjective("", 1)(f64(1))
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} - {".lock"} == {".cpp"}


def test_compile_error_names_missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(szmod.CompileError, match="compiler 'no-such-compiler' not found"):
        szmod.jacobian(szmod.compile(torch.sum), f64(1, 2))


@pytest.mark.parametrize("group_type", ["szmod::Team", "auto"])
def test_cpp_objective_matches_python_reference(target, group_type):
    centers, data = torch.randn(2, 2, 37, dtype=torch.float64, device=target)
    objective = szmod.CppObjective(SOURCES[group_type], 2, [centers])

    def reference(x, z):
        return (x - z.mean(0) - centers[0]).square().sum(), (x - centers[1]).square().sum()

    options = {"data": data, "lr": 0.1, "steps": 5, "seed": 0, "smoothing": 1e-3}
    actual, expected = (szmod.minimize(fn, centers[0], **options) for fn in (objective, reference))
    assert "fused" in actual.message
    assert_close(actual.x, expected.x)
    assert_close(actual.fun, expected.fun)
    with pytest.raises(ValueError, match="width must be from 37 to 37, got 0"):
        objective(centers[0])


@pytest.mark.parametrize(("group_type", "block_count"), [("szmod::Team", 1), ("auto", 6)])
def test_cpp_objective_uses_multiple_blocks_only_with_generic_group(
    emulated_toolchain, read_launches, group_type, block_count
):
    centers, data = torch.randn(2, 2, 30_000, dtype=torch.float64)
    objective = szmod.CppObjective(SOURCES[group_type], 2, [centers])
    options = {"data": data, "batch_size": 2, "weighting": szmod.Static([1, 0]), "smoothing": 1e-3}
    result = szmod.minimize(objective, centers[1], lr=0.25, steps=3, central=True, **options)
    minimizer = centers[0] + data.mean(0)
    assert_close(result.x, minimizer + (centers[1] - minimizer) / 8)
    assert read_launches()[0][0] == block_count


def test_compile_error_includes_compiler_diagnostics():
    with pytest.raises(szmod.CompileError, match="invalid_source"):
        szmod.CppObjective("#error invalid_source", 1)(f64(1))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_build_library_rejects_host_call_in_cuda_kernel():
    source = "inline double host_only(double x) { return x; }" + QUADRATIC_SOURCE.replace(
        "a * a", "host_only(a)"
    )
    with pytest.raises(szmod.CompileError, match="calling a __host__ function"):
        build.build_library(
            f"{source} using Objective = Custom<double>;",
            ["sweep"],
            build.make_cuda_toolchain(9, 0),
        )


def test_record_tape_disables_cudnn_during_call():
    assert record_tape(lambda: torch.backends.cudnn.enabled, [f64(1)])[1] is False
    assert torch.backends.cudnn.enabled


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_build_library_compiles_generated_and_custom_cuda_code(emulated_toolchain):
    weights = torch.randn(9, 4)

    def fn(x, z):
        scores = (x * z).tanh() @ weights
        return scores.softmax(1).amax(), x[z.argmax(1)].round().sum(), x.abs().pow(1.5).sum()

    compiled = szmod.compile(fn)
    szmod.minimize(compiled, torch.ones(9), data=torch.randn(6, 9), batch_size=3, lr=0.1, steps=1)
    generated = compiled.programs.latest[0].plan.source
    custom_sources = [f"{source} using Objective = Custom<double>;" for source in SOURCES.values()]
    for source, ops in (
        (generated, ["run"]),
        (custom_sources[0], ["run"]),
        (custom_sources[1], ["sweep"]),
    ):
        library = build.build_library(source, ops, build.make_cuda_toolchain(9, 0))
        assert b"sm_90" in library.read_bytes()
        assert max(read_stack_sizes(library).values()) <= MAX_STACK_BYTES
