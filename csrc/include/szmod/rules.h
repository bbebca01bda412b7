// Weight rules: the coefficients that combine the objectives' gradients.
//
// A step calls, in this order:
//   update_coefficients(squared row norms)   sets the coefficients c for the current weights
//   update_weights(J1 J2^T c)                or, for kMinNorm, solve_min_norm(Gram matrix)
#pragma once

#include "szmod/min_norm.h"
#include "szmod/simplex.h"

namespace szmod {

enum class RuleKind : int64_t { kStatic, kMoDo, kBalanced, kMinNorm };

struct Rule {
  RuleKind kind;
  double learning_rate, rho;
  bool has_one_sweep;  // the update of x then uses the weights from before this sweep
};

// A view of the float64 vector that a rule keeps: rows of M numbers, then scalars.
class RuleState {
 public:
  enum Row { kCoefficients, kWeights, kLambda, kMeanSquare, kNorm, kRowCount };
  static constexpr int kScalarCount = 3;

  SZMOD_INLINE RuleState(double* data, int objective_count)
      : data_(data), objective_count_(objective_count) {}
  SZMOD_INLINE static constexpr int get_size(int objective_count) {
    return kRowCount * objective_count + kScalarCount;
  }

  // The factors of the gradients in this step's update of x.
  SZMOD_INLINE double* get_coefficients() const { return data_ + kCoefficients * objective_count_; }
  // The weights of the unscaled objectives.
  SZMOD_INLINE double* get_weights() const { return data_ + kWeights * objective_count_; }

  SZMOD_INLINE void update_coefficients(const Rule& rule, const double* squared_norms) const {
    if (rule.kind == RuleKind::kBalanced) update_norms(squared_norms);
    write_scaled_lambda(rule, get_coefficients());
  }

  // Overwrites `gradient`.
  SZMOD_KERNEL void update_weights(const Rule& rule, double* gradient) const {
    if (rule.kind == RuleKind::kMoDo) {
      for (int i = 0; i < objective_count_; ++i) {
        gradient[i] =
            get_lambda()[i] - rule.learning_rate * (gradient[i] + rule.rho * get_lambda()[i]);
      }
      project_simplex(SerialGroup{}, gradient, objective_count_, get_lambda());
    } else if (rule.kind == RuleKind::kBalanced && get_scaled_step_count() > 1) {
      update_balanced_lambda(rule.learning_rate, gradient);
    }
    write_weights(rule, !rule.has_one_sweep);
  }

  // All threads of the group call this method; only one calls the others.
  template <class Group>
  SZMOD_KERNEL void solve_min_norm(const Group& group, const Rule& rule, double* gram,
                                   double* work) const {
    MinNorm<Group>(group, gram, objective_count_, work).solve(get_lambda());
    if (group.is_thread_zero()) write_weights(rule, true);
  }

 private:
  static constexpr double kDecay = 0.9;
  static constexpr int kWarmUpSteps = 100;

  // The weights of the scaled objectives.
  SZMOD_INLINE double* get_lambda() const { return data_ + kLambda * objective_count_; }
  SZMOD_INLINE double* get_mean_squares() const { return data_ + kMeanSquare * objective_count_; }
  SZMOD_INLINE double* get_norms() const { return data_ + kNorm * objective_count_; }
  SZMOD_INLINE double& get_common_norm() const { return data_[kRowCount * objective_count_]; }
  SZMOD_INLINE double& get_scaled_step_count() const {
    return data_[kRowCount * objective_count_ + 1];
  }
  SZMOD_INLINE double& get_bias_correction() const {
    return data_[kRowCount * objective_count_ + 2];
  }

  SZMOD_INLINE double get_scale(int i) const {
    return get_norms()[i] > 0 ? get_common_norm() / get_norms()[i] : 0.0;
  }

  // An objective whose gradient has always been zero is inactive, and keeps its weight.
  SZMOD_INLINE double get_active_fraction() const {
    double active_fraction = 0;
    for (int i = 0; i < objective_count_; ++i)
      active_fraction += get_norms()[i] > 0 ? get_lambda()[i] : 0.0;
    return active_fraction;
  }

  SZMOD_INLINE void update_norms(const double* squared_norms) const {
    get_bias_correction() = kDecay * get_bias_correction() + (1 - kDecay);
    const double update_fraction = (1 - kDecay) / get_bias_correction();
    const bool is_warming_up = get_scaled_step_count() < kWarmUpSteps;
    double total = 0;
    int active_count = 0;
    for (int i = 0; i < objective_count_; ++i) {
      get_mean_squares()[i] += update_fraction * (squared_norms[i] - get_mean_squares()[i]);
      const double rms_norm = std::sqrt(get_mean_squares()[i]);
      // Scales that kept shrinking would cycle near an objective's own minimum.
      get_norms()[i] =
          is_warming_up ? rms_norm : max(get_norms()[i], min(rms_norm, get_common_norm()));
      total += get_norms()[i];
      active_count += get_norms()[i] > 0;
    }
    if (active_count == 0) return;
    if (is_warming_up) get_common_norm() = total / active_count;
    get_scaled_step_count() += 1;
    if (get_active_fraction() > 0) return;
    for (int i = 0; i < objective_count_; ++i) get_lambda()[i] = 1.0 / objective_count_;
  }

  SZMOD_KERNEL void update_balanced_lambda(double learning_rate, double* gradient) const {
    const double active_fraction = get_active_fraction();
    double trace = 0;
    for (int i = 0; i < objective_count_; ++i)
      trace += get_scale(i) * get_scale(i) * get_mean_squares()[i];
    if (!(trace > DBL_MIN)) return;
    for (int i = 0; i < objective_count_; ++i) {
      const double unprojected =
          get_lambda()[i] / active_fraction - learning_rate / trace * get_scale(i) * gradient[i];
      gradient[i] = get_norms()[i] > 0 ? unprojected : -INFINITY;
    }
    project_simplex(SerialGroup{}, gradient, objective_count_, gradient);
    for (int i = 0; i < objective_count_; ++i)
      get_lambda()[i] = get_norms()[i] > 0 ? active_fraction * gradient[i] : get_lambda()[i];
  }

  SZMOD_INLINE void write_scaled_lambda(const Rule& rule, double* out) const {
    const double active_fraction = rule.kind == RuleKind::kBalanced ? get_active_fraction() : 0.0;
    for (int i = 0; i < objective_count_; ++i)
      out[i] =
          active_fraction > 0 ? get_lambda()[i] / active_fraction * get_scale(i) : get_lambda()[i];
  }

  SZMOD_INLINE void write_weights(const Rule& rule, bool updates_coefficients) const {
    write_scaled_lambda(rule, get_weights());
    double total = 0;
    for (int i = 0; i < objective_count_; ++i) {
      total += get_weights()[i];
      if (updates_coefficients) get_coefficients()[i] = get_weights()[i];
    }
    if (rule.kind != RuleKind::kBalanced) return;
    for (int i = 0; i < objective_count_; ++i) get_weights()[i] /= total;
  }

  double* data_;
  int objective_count_;
};

}  // namespace szmod
