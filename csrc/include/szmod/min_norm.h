// The simplex weights w that minimize |J^T w|, from the Gram matrix J J^T.
//
// Up to a factor they are the non-negative least-squares solution of |J^T w|^2 + (sum(w) - 1)^2.
// That is solved exactly by Lawson and Hanson's active-set method, on rows scaled to unit length,
// so that rows of very different sizes keep their relative accuracy.
#pragma once

#include "szmod/group.h"

namespace szmod {

SZMOD_INLINE constexpr int64_t get_min_norm_work_size(int row_count) {
  return int64_t(row_count) * (row_count + 6);
}

// Every thread of the group has its own copy of this object, and calls `solve`.
template <class Group>
class MinNorm {
 public:
  // Reads the lower half of `gram`, and overwrites it all.
  SZMOD_KERNEL MinNorm(const Group& group, double* gram, int row_count, double* work)
      : group_(group),
        row_count_(row_count),
        system_(gram),
        factor_(work),
        target_(work + int64_t(row_count) * row_count),
        projected_target_(target_ + row_count),
        residual_(projected_target_ + row_count),
        trial_(residual_ + row_count),
        support_(trial_ + row_count),
        gains_(support_ + row_count) {}

  SZMOD_KERNEL void solve(double* weights) {
    // If any rows are zero, they divide all the weight equally.
    group_.each(row_count_, [&](int64_t i) { weights[i] = get_system(i, i) == 0; });
    if (sum(row_count_, [&](int64_t i) { return weights[i]; }) == 0) {
      scale_rows();
      // The bound only guards against cycling in rounding errors.
      for (int iteration = 0; iteration < 8 * row_count_ + 8; ++iteration) {
        const int row = find_entering_row(weights);
        if (row < 0) break;
        assign(gains_[row], add_to_support(row, weights) ? 0.0 : double(kRejected));
      }
      group_.each(row_count_, [&](int64_t i) { weights[i] *= target_[i]; });
    }
    const double total = sum(row_count_, [&](int64_t i) { return weights[i]; });
    group_.each(row_count_, [&](int64_t i) { weights[i] /= total; });
    group_.sync();
  }

 private:
  static constexpr double kRejected = -1;  // the gain of a row that could not join the support
  // A triangular solve finds this many unknowns between two barriers.
  static constexpr int kPanelSize = std::is_same_v<Group, SerialGroup> ? 1 : 8;

  SZMOD_KERNEL double& get_system(int64_t a, int64_t b) const {
    return system_[a * row_count_ + b];
  }
  SZMOD_KERNEL int get_support(int64_t index) const { return int(support_[index]); }

  // The support's Cholesky factor L is below the diagonal, and L^T above it, so that both solves
  // read along rows. The diagonal holds reciprocals.
  SZMOD_KERNEL double& get_factor(int64_t a, int64_t b) const {
    return factor_[a * row_count_ + b];
  }

  template <class Term>
  SZMOD_KERNEL double sum(int count, Term term) const {
    return group_.template sum<double, 1>(count,
                                          [&](int64_t i) { return Vec<double, 1>{term(i)}; })[0];
  }

  // The last index below `count` that satisfies `predicate`, or -1.
  template <class Predicate>
  SZMOD_KERNEL int find_last(int count, Predicate predicate) const {
    return int(group_.template reduce_max_nonnegative<double>(
               count, [&](int64_t i) { return predicate(i) ? double(int(i) + 1) : 0.0; })) -
           1;
  }

  SZMOD_KERNEL void assign(double& destination, double value) const {
    group_.sync();
    if (group_.is_thread_zero()) destination = value;
    group_.sync();
  }

  SZMOD_KERNEL void scale_rows() const {
    double* norms = trial_;
    const double min_norm = -group_.template reduce_max<double>(
        row_count_, [&](int64_t i) { return -(norms[i] = std::sqrt(get_system(i, i))); });
    group_.each(row_count_, [&](int64_t i) { target_[i] = min_norm / norms[i], gains_[i] = 0; });
    group_.sync();
    for (int a = 0; a < row_count_; ++a) {
      group_.each(a + 1, [&](int64_t b) {
        get_system(b, a) = get_system(a, b) =
            get_system(a, b) / norms[a] / norms[b] + target_[a] * target_[b];
      });
    }
    group_.sync();
  }

  // The negative partial derivative for `row`, or zero if it is below the rounding error.
  template <class AnyGroup>
  SZMOD_KERNEL double compute_gain(const AnyGroup& group, int64_t row,
                                   const double* weights) const {
    const auto sums = group.template sum<double, 2>(support_size_, [&](int64_t index) {
      const double term = get_system(row, get_support(index)) * weights[get_support(index)];
      return Vec<double, 2>{term, std::fabs(term)};
    });
    const double gain = target_[row] - sums[0];
    return gain > 8 * DBL_EPSILON * (target_[row] + sums[1]) ? gain : 0.0;
  }

  // Any row with a positive gain may enter, so all gains are recomputed only when none is positive.
  SZMOD_KERNEL int find_entering_row(const double* weights) const {
    const auto get_stored_gain = [&](int64_t row) {
      const double gain = max(0.0, gains_[row]);
      return weights[row] == 0 ? gain : 0.0;
    };
    for (bool is_recomputed = false;;) {
      const double stored_gain =
          group_.template reduce_max_nonnegative<double>(row_count_, get_stored_gain);
      if (stored_gain > 0) {
        const int row =
            find_last(row_count_, [&](int64_t i) { return get_stored_gain(i) == stored_gain; });
        const double current_gain = compute_gain(group_, row, weights);
        if (current_gain > 0 && current_gain >= stored_gain / 2) return row;
        assign(gains_[row], current_gain);
        continue;
      }
      if (is_recomputed) return -1;
      group_.each(row_count_, [&](int64_t row) {
        if (weights[row] != 0 || gains_[row] == kRejected) return;
        gains_[row] = compute_gain(SerialGroup{}, row, weights);
      });
      is_recomputed = true;
    }
  }

  // Solves L out = residual_, or with IsTransposed L^T out = residual_, in the first `count` rows.
  template <bool IsTransposed>
  SZMOD_KERNEL void solve_triangular(int count, double* out) const {
    const auto get_row = [=](int position) {
      return IsTransposed ? count - 1 - position : position;
    };
    group_.sync();
    for (int first = 0; first < count; first += kPanelSize) {
      // Each thread solves the panel's own triangle, and eliminates it from some of the other rows.
      Vec<double, kPanelSize> solved{};
      Vec<const double*, kPanelSize> factor_rows{};
      SZMOD_UNROLL
      for (int p = 0; p < kPanelSize; ++p) {
        if (first + p >= count) break;
        const int row = get_row(first + p);
        double residual = residual_[row];
        SZMOD_UNROLL
        for (int q = 0; q < p; ++q) residual -= factor_rows[q][row] * solved[q];
        factor_rows[p] = &get_factor(row, 0);
        solved[p] = residual * factor_rows[p][row];
      }
      SZMOD_UNROLL
      for (int p = 0; p < kPanelSize; ++p) {
        if (first + p < count && group_.is_thread_zero()) out[get_row(first + p)] = solved[p];
      }
      const int start = IsTransposed ? 0 : first + kPanelSize;
      group_.each(count - first - kPanelSize, [&](int64_t i) {
        double residual = residual_[start + i];
        SZMOD_UNROLL
        for (int p = 0; p < kPanelSize; ++p) residual -= factor_rows[p][start + i] * solved[p];
        residual_[start + i] = residual;
      });
      group_.sync();
    }
  }

  // Puts `row` at this index of the support, and computes its row of L and entry of L^-1 target.
  SZMOD_KERNEL void factorize_row(int index, int row) const {
    double* factor_row = &get_factor(index, 0);
    group_.each(index, [&](int64_t i) { residual_[i] = get_system(row, get_support(i)); });
    solve_triangular<false>(index, factor_row);
    group_.each(index, [&](int64_t i) { get_factor(i, index) = factor_row[i]; });
    const auto sums = group_.template sum<double, 2>(index, [&](int64_t i) {
      return Vec<double, 2>{factor_row[i] * factor_row[i], factor_row[i] * projected_target_[i]};
    });
    if (group_.is_thread_zero()) {
      support_[index] = row;
      factor_row[index] = 1 / std::sqrt(max(get_system(row, row) - sums[0], DBL_EPSILON));
      projected_target_[index] = (target_[row] - sums[1]) * factor_row[index];
    }
    group_.sync();
  }

  SZMOD_KERNEL void solve_on_support() const {
    group_.each(support_size_, [&](int64_t i) { residual_[i] = projected_target_[i]; });
    solve_triangular<true>(support_size_, trial_);
  }

  SZMOD_KERNEL bool add_to_support(int row, double* weights) {
    // A dependent row has a tiny pivot, and so displaces one of those that it depends on.
    factorize_row(support_size_, row);
    if (!(projected_target_[support_size_] > 0)) return false;
    ++support_size_;
    do {
      solve_on_support();
    } while (step_toward_trial(weights));
    return true;
  }

  // Takes the longest step that keeps the weights nonnegative; true if a row left the support.
  SZMOD_KERNEL bool step_toward_trial(double* weights) {
    const auto get_max_fraction = [&](int64_t index) {
      const double weight = weights[get_support(index)];
      return trial_[index] > 0 ? 2.0
             : weight > 0      ? min(2.0, weight / (weight - trial_[index]))
                               : 0.0;
    };
    const double limit = -group_.template reduce_max<double>(
        support_size_, [&](int64_t i) { return -get_max_fraction(i); });
    const double fraction = min(limit, 1.0);
    const int leaving_index = limit > 1 ? -1 : find_last(support_size_, [&](int64_t i) {
      return get_max_fraction(i) == limit;
    });
    group_.each(support_size_, [&](int64_t index) {
      double& weight = weights[get_support(index)];
      weight = index == leaving_index
                   ? 0.0
                   : max(0.0, (1 - fraction) * weight + fraction * trial_[index]);
    });
    group_.sync();
    if (leaving_index < 0) return false;
    --support_size_;
    for (int index = leaving_index; index < support_size_; ++index)
      factorize_row(index, get_support(index + 1));
    return true;
  }

  Group group_;
  int row_count_, support_size_ = 0;
  double *system_, *factor_, *target_, *projected_target_, *residual_, *trial_, *support_, *gains_;
};

}  // namespace szmod
