// The CUDA library. The CPU library defines the schemas, and is loaded first.
#include "cuda/device.h"
// The ops are written against the Device above.
#include "ops/dispatcher.h"
#include "ops/library.h"

STABLE_TORCH_LIBRARY_IMPL(szmod, CUDA, library) { SZMOD_OPS(SZMOD_IMPLEMENT_OP) }
