// All ops for the Device that the including file has defined.
#pragma once

#include "ops/batched.h"
#include "ops/problems.h"
#include "ops/step.h"

extern "C" __attribute__((visibility("default"))) const szmod::OpTable* szmod_op_table() {
#define SZMOD_TABLE_ENTRY(name, schema, parameters) &szmod::ops::name,
  static const szmod::OpTable table {
    &szmod::argument_error_handler, SZMOD_OPS(SZMOD_TABLE_ENTRY)
  };
#undef SZMOD_TABLE_ENTRY
  return &table;
}
