cmake_minimum_required(VERSION 3.24)
project(szmod LANGUAGES CXX)

set(TORCH_INCLUDE_DIR "" CACHE PATH "The include directory of torch 2.11 or newer")
set(SZMOD_CUDA "AUTO" CACHE STRING "Build the CUDA library: AUTO (if nvcc is found), ON or OFF")
set(SZMOD_CUDA_ARCHITECTURES "75-virtual;80-real;90" CACHE STRING "GPUs to compile for")
option(SZMOD_EMULATION "Build only the CPU emulation of the CUDA library, for the tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_SKIP_RPATH ON)

add_library(kernels INTERFACE)
target_include_directories(kernels INTERFACE csrc csrc/include)
# These let selections and square roots vectorize. -ffast-math would cancel finite differences.
target_compile_options(kernels INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-math-errno;-fno-trapping-math>"
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-tree-loop-distribute-patterns>")

if(SZMOD_EMULATION)
  add_library(szmod_emulated MODULE tests/emulation/library.cpp)
  target_include_directories(szmod_emulated BEFORE PRIVATE tests/emulation)
  target_link_libraries(szmod_emulated PRIVATE kernels)
  target_compile_options(szmod_emulated PRIVATE -O1)
  return()
endif()

# An empty library with torch's name: at run time the loader finds the one that torch has loaded.
file(CONFIGURE OUTPUT stub.cpp CONTENT "")
function(add_torch_library name stub source)
  if(NOT TARGET ${stub})
    add_library(${stub} SHARED ${CMAKE_BINARY_DIR}/stub.cpp)
  endif()
  add_library(${name} MODULE ${source})
  target_include_directories(${name} SYSTEM PRIVATE ${TORCH_INCLUDE_DIR})
  target_compile_definitions(${name} PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
  target_link_options(${name} PRIVATE LINKER:--no-as-needed)
  target_link_libraries(${name} PRIVATE kernels ${stub})
  install(TARGETS ${name} DESTINATION szmod_ext)
endfunction()

add_torch_library(szmod_cpu torch_cpu csrc/cpu/library.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_torch_library(szmod_cpu_avx2 torch_cpu csrc/cpu/library.cpp)
  target_compile_options(szmod_cpu_avx2 PRIVATE -march=x86-64-v3)
  add_torch_library(szmod_cpu_avx512 torch_cpu csrc/cpu/library.cpp)
  target_compile_options(szmod_cpu_avx512 PRIVATE -march=x86-64-v4 -mprefer-vector-width=512)
endif()

set(severity FATAL_ERROR)
if(SZMOD_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(SZMOD_CUDA ${CMAKE_CUDA_COMPILER})
  set(severity WARNING)
endif()
if(SZMOD_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES ${SZMOD_CUDA_ARCHITECTURES})
  enable_language(CUDA)
  # CMake would silently fall back to an older standard, and the headers would not compile.
  if(NOT "cuda_std_20" IN_LIST CMAKE_CUDA_COMPILE_FEATURES)
    message(${severity} "The CUDA library is not built: it needs nvcc 12 and CMake 3.25.2 or "
      "newer, got nvcc ${CMAKE_CUDA_COMPILER_VERSION} and CMake ${CMAKE_VERSION}")
    set(SZMOD_CUDA OFF)
  endif()
endif()
if(SZMOD_CUDA)
  add_torch_library(szmod_cuda torch_cuda csrc/cuda/library.cu)
  target_link_libraries(szmod_cuda PRIVATE torch_cpu)
  target_compile_definitions(szmod_cuda PRIVATE USE_CUDA)
  # By default nvcc only warns of a call from a kernel into host code, and drops the kernel's body.
  target_compile_options(szmod_cuda PRIVATE
    --threads=0 --expt-relaxed-constexpr -Werror=cross-execution-space-call)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS csrc/bindings/module.cpp)
target_include_directories(_native SYSTEM PRIVATE ${TORCH_INCLUDE_DIR})
target_link_libraries(_native PRIVATE kernels)
install(TARGETS _native DESTINATION szmod_ext)

# szmod.compile builds generated objectives against these headers.
install(DIRECTORY csrc DESTINATION szmod_ext FILES_MATCHING PATTERN "*.h")
