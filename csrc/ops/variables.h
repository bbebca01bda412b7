// A call of an op on a list of variable tensors.
#pragma once

#include "ops/call.h"
#include "ops/table.h"
#include "szmod/kernels/tiles.h"

namespace szmod::ops {

class VariablesCall : public OpCall {
 public:
  explicit VariablesCall(SZMOD_VARIABLES)
      : OpCall("x", get_first_tensor(x)), x_(x), low_(low), high_(high) {
    const int64_t count = x.size();
    settings_ = static_cast<const Settings*>(
        check_array("settings", settings, Dtype::kFloat64, kHost, {count, kSettingsWidth}));
    for (const Array& tensor : x) {
      dispatch_storage("x", tensor, [](auto) {});
      check_array("x", tensor, tensor.dtype, device_index, {kAny});
      size_ += tensor.numel;
    }
    if (low.empty() && high.empty()) return;
    check_like_x("low", low);
    check_like_x("high", high);
  }

  int64_t get_size() const { return size_; }

  void set_origin(const Arrays& origin) {
    check_like_x("origin", origin);
    auxiliaries_ = &origin;
  }

  void set_moments(const Arrays& moments) {
    if (moments.empty()) return;
    check_range("len(moments)", moments.size(), x_.size(), x_.size());
    for (size_t i = 0; i < x_.size(); ++i) {
      const Dtype dtype = x_[i].dtype == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
      check_array("moments", moments[i], dtype, device_index, {2, x_[i].numel});
    }
    auxiliaries_ = &moments;
  }

  // Runs `body` on every tile; an element takes `cost` operations. Each dtype has its own kernel,
  // since on a GPU the widest would set the registers of all.
  template <class Body>
  void launch_tiles(int64_t cost, const Body& body) const {
    launch_tiles_for_dtype<Float16>(cost, body);
    launch_tiles_for_dtype<BFloat16>(cost, body);
    launch_tiles_for_dtype<float>(cost, body);
    launch_tiles_for_dtype<double>(cost, body);
  }

 private:
  template <class S, class Body>
  void launch_tiles_for_dtype(int64_t cost, const Body& body) const {
    low_.empty() ? launch_segments<S, ScalarBox<S>>(cost, body)
                 : launch_segments<S, ArrayBox<S>>(cost, body);
  }

  // Many tensors share a launch.
  template <class S, class Box, class Body>
  void launch_segments(int64_t cost, const Body& body) const {
    TileKernel<Body, S, Box> kernel;
    kernel.body = body;
    kernel.segment_count = 0;
    int64_t column = 0, tile = 0, block_count = 0, element_count = 0;
    for (size_t i = 0; i < x_.size(); ++i) {
      const int64_t size = x_[i].numel, tile_count = ceil_div(size, kTileSize);
      if (x_[i].dtype == kDtypeOf<S> && size > 0) {
        const bool has_bounds = !low_.empty();
        kernel.segments[kernel.segment_count++] = {x_[i].data,
                                                   has_bounds ? low_[i].data : nullptr,
                                                   has_bounds ? high_[i].data : nullptr,
                                                   auxiliaries_ ? (*auxiliaries_)[i].data : nullptr,
                                                   size,
                                                   column,
                                                   tile,
                                                   int(block_count),
                                                   settings_[i]};
        block_count += tile_count;
        element_count += size;
      }
      column += size;
      tile += tile_count;
      if (kernel.segment_count == kernel.kCapacity ||
          (kernel.segment_count > 0 && i + 1 == x_.size())) {
        launch(block_count, cost * element_count / block_count, kernel, kTileWidth);
        kernel.segment_count = block_count = element_count = 0;
      }
    }
  }

  static const Array& get_first_tensor(const Arrays& x) {
    check_range("len(x)", x.size(), 1);
    return x[0];
  }

  void check_like_x(const char* name, const Arrays& arrays) const {
    if (arrays.size() != x_.size()) {
      throw_argument_error(name, "a list of len(x) = " + std::to_string(x_.size()) + " tensors",
                           std::to_string(arrays.size()));
    }
    for (size_t i = 0; i < x_.size(); ++i) {
      check_array(name, arrays[i], x_[i].dtype, device_index, {x_[i].numel});
    }
  }

  const Arrays &x_, &low_, &high_;
  const Arrays* auxiliaries_ = nullptr;
  const Settings* settings_;
  int64_t size_ = 0;
};

}  // namespace szmod::ops
