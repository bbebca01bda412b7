// One call of an op: checks each argument before a kernel accesses it.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "ops/table.h"
#include "szmod/rules.h"

namespace szmod::ops {

constexpr int64_t kAny = -1;
constexpr int64_t kMaxSteps = int64_t(1) << 55;
// Row indices are sampled from 32 random bits.
constexpr int64_t kMaxDataRows = int64_t(1) << 31;

using Shape = std::initializer_list<int64_t>;

template <class T>
constexpr Dtype kDtypeOf = std::is_same_v<T, double>     ? Dtype::kFloat64
                           : std::is_same_v<T, float>    ? Dtype::kFloat32
                           : std::is_same_v<T, BFloat16> ? Dtype::kBFloat16
                           : std::is_same_v<T, Float16>  ? Dtype::kFloat16
                                                         : Dtype::kInt64;

inline std::string format_shape(const int64_t* sizes, size_t rank) {
  std::string text = "(";
  for (size_t axis = 0; axis < rank; ++axis) {
    text += axis ? ", " : "";
    text += axis >= Array::kMaxAxes ? "..."
            : sizes[axis] == kAny   ? "any"
                                    : std::to_string(sizes[axis]);
  }
  return text + ")";
}

[[noreturn]] __attribute__((noinline, cold)) inline void throw_argument_error(
    const char* name, const std::string& expected, const std::string& actual) {
  const std::string message = std::string(name) + " must be " + expected + ", got " + actual;
  if (argument_error_handler) argument_error_handler(message.c_str());
  throw std::invalid_argument(message);
}

__attribute__((noinline)) inline void* check_array(const char* name, const Array& array,
                                                   Dtype dtype, int device, Shape shape) {
  if (array.dtype != dtype)
    throw_argument_error(name, format_dtype(dtype), format_dtype(array.dtype));
  if (array.device != device) {
    throw_argument_error(name, "on " + format_device(device), format_device(array.device));
  }
  bool has_shape = array.rank == int(shape.size());
  for (int axis = 0; has_shape && axis < array.rank; ++axis) {
    has_shape = shape.begin()[axis] == kAny || shape.begin()[axis] == array.shape[axis];
  }
  if (!has_shape) {
    throw_argument_error(name, "of shape " + format_shape(shape.begin(), shape.size()),
                         format_shape(array.shape, array.rank));
  }
  if (!array.is_contiguous) throw_argument_error(name, "contiguous", "a non-contiguous tensor");
  return array.data;
}

inline int64_t check_range(const char* name, int64_t value, int64_t low, int64_t high = INT64_MAX) {
  if (value < low || value > high) {
    throw_argument_error(name,
                         high == INT64_MAX
                             ? "at least " + std::to_string(low)
                             : "from " + std::to_string(low) + " to " + std::to_string(high),
                         std::to_string(value));
  }
  return value;
}

inline RuleKind check_rule_kind(int64_t rule_kind) {
  return RuleKind(check_range("rule_kind", rule_kind, 0, int64_t(RuleKind::kMinNorm)));
}

// Calls visit(T{}) for the array's type.
template <class Visit>
void dispatch_real(const char* name, const Array& array, Visit visit) {
  if (array.dtype == Dtype::kFloat64) return visit(double{});
  if (array.dtype == Dtype::kFloat32) return visit(float{});
  throw_argument_error(name, "float32 or float64", format_dtype(array.dtype));
}

template <class Visit>
void dispatch_storage(const char* name, const Array& array, Visit visit) {
  if (array.dtype == Dtype::kFloat16) return visit(Float16{});
  if (array.dtype == Dtype::kBFloat16) return visit(BFloat16{});
  if (array.dtype > Dtype::kFloat64)
    throw_argument_error(name, "floating point", format_dtype(array.dtype));
  dispatch_real(name, array, visit);
}

// The device is that of the op's first argument.
class OpCall : public Device {
 public:
  OpCall(const char* name, const Array& first_argument)
      : Device(check_device(name, first_argument)), device_index(first_argument.device) {}

  template <class T>
  T* get_data(const char* name, const Array& array, Shape shape) const {
    return static_cast<T*>(check_array(name, array, kDtypeOf<T>, device_index, shape));
  }

  template <class T>
  T* get_data(const char* name, const OptionalArray& optional, Shape shape) const {
    return optional ? get_data<T>(name, *optional, shape) : nullptr;
  }

  const int device_index;

 private:
  static int check_device(const char* name, const Array& first_argument) {
    if ((first_argument.device == kHost) != kUsesHostMemory) {
      throw_argument_error(name, "on the device of the other tensors",
                           format_device(first_argument.device));
    }
    return first_argument.device;
  }
};

}  // namespace szmod::ops
