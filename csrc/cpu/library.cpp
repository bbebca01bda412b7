// The CPU library. It is compiled once for each instruction set.
#include "cpu/device.h"
// The ops are written against the Device above.
#include "ops/dispatcher.h"
#include "ops/library.h"

STABLE_TORCH_LIBRARY(szmod, library) { SZMOD_OPS(SZMOD_DEFINE_OP) }
STABLE_TORCH_LIBRARY_IMPL(szmod, CPU, library) { SZMOD_OPS(SZMOD_IMPLEMENT_OP) }
