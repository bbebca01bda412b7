// The CUDA library, built for the CPU against the emulation in this directory.
#include "cuda/device.h"
// The ops are written against the Device above.
#include "ops/library.h"
