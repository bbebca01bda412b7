// The hyperparameters of one tensor of variables, and the size of its tiles.
#pragma once

#include "szmod/portable.h"

namespace szmod {

// Elements in a tile, and the threads that a GPU gives to one.
constexpr int kTileSize = 2048, kTileWidth = 128;

// One row of a float64 table, whose column numbers are exported as szmod_ext.Setting.
struct Settings {
  double learning_rate, beta1, beta2;
  double update_count;  // Adam's count, this update included
  // A probe perturbs x by max(step_size, relative_step_size * |x|).
  double step_size, relative_step_size;
  double resolution;  // a step size below resolution * |x| underflows
  double low, high;   // finite; used where the bounds are not given as arrays
};

constexpr int kSettingsWidth = sizeof(Settings) / sizeof(double);

template <class T>
struct Interval {
  T low, high;
};

}  // namespace szmod
