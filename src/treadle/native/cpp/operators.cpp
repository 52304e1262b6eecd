// PyTorch's common operators on float32 tensors of any layout, for `operators.py`.
#include "products.h"

// Matrices of one shape, each a fixed number of elements after the one before.
struct Batch {
  Matrix<float> first;
  long stride;

  Matrix<float> operator[](long number) const {
    return {first.data + number * stride, first.rows, first.columns, first.row_stride};
  }
};

// Calls `visit` with this thread's rows of each matrix of a batch. Element-wise operators divide
// their work in the same way, so a thread mostly reads what it has written itself.
template <class Visit>
INLINE void for_own_rows(Thread thread, long matrices, long rows, Visit visit) {
  Range share = thread.share(matrices * rows);
  for (long at = share.begin; at < share.end;) {
    long count = smaller(BLOCK_ROWS, smaller(share.end - at, rows - at % rows));
    visit(at / rows, at % rows, count);
    at += count;
  }
}

// results = lefts x rights + biases. The results are contiguous.
void batched_product(Thread thread, long matrices, Matrix<float> left, long left_stride,
                     Matrix<float> right, long right_stride, bool is_transposed, const float* bias,
                     long bias_stride, Matrix<float> result) {
  Batch lefts = {left, left_stride};
  Batch rights = {right, right_stride};
  Batch results = {result, result.rows * result.columns};
  for_own_rows(thread, matrices, result.rows, [&](long number, long first, long count) {
    Finish finish = {.bias = bias ? bias + number * bias_stride : nullptr};
    multiply(lefts[number].slice_rows(first, count), {rights[number], is_transposed},
             results[number].slice_rows(first, count), finish);
  });
}
EXPORT(batched_product)

// The results are contiguous.
void batched_transpose(Thread thread, long matrices, Matrix<float> source, long source_stride,
                       Matrix<float> result) {
  Batch sources = {source, source_stride};
  Batch results = {result, result.rows * result.columns};
  for_own_rows(thread, matrices, result.rows, [&](long number, long first, long count) {
    transpose_into(sources[number].slice_columns(first, count),
                   results[number].slice_rows(first, count));
  });
}
EXPORT(batched_transpose)

// A tensor as three nested loops see it. Its elements are float32, or bool with one byte, or int64
// with eight.
struct Operand {
  char* data;
  long element_bytes;
  long strides[3];  // in bytes; 0 where it is broadcast, or where a result is reduced

  char* at(long i, long j, long k) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2];
  }
  bool is_plain() const { return element_bytes == 4 && strides[2] == 4; }
};

// `layouts.py` writes this.
struct Layout {
  long sizes[3];
  long shared_loop;  // the one that threads divide among them, or -1 for a small tensor
  Operand result;
  Operand inputs[3];
};

// The innermost loop takes so many elements at a time.
constexpr long STRIP = 512;

// Some consecutive elements of an operand, as contiguous float32. They are copied only if need be.
class Strip {
 public:
  INLINE Strip(const Operand& operand, long i, long j, long k, long count) {
    values = reinterpret_cast<float*>(operand.at(i, j, k));
    if (operand.is_plain()) return;
    if (operand.strides[2] == 0) {
      step = 0;
      convert(operand, 1);
      store(copy, Floats(copy[0]));
    } else {
      convert(operand, count);
    }
    values = copy;
  }

  INLINE Floats vector(long first, long count) const { return load(values + first * step, count); }

 private:
  void convert(const Operand& operand, long count) {
    const char* source = reinterpret_cast<const char*>(values);
    long stride = operand.strides[2];
    if (operand.element_bytes == 4) {
      for (long n = 0; n < count; n++) {
        copy[n] = *reinterpret_cast<const float*>(source + n * stride);
      }
    } else if (operand.element_bytes == 1) {
      for (long n = 0; n < count; n++) copy[n] = source[n * stride];
    } else {
      for (long n = 0; n < count; n++) {
        copy[n] = *reinterpret_cast<const long*>(source + n * stride);
      }
    }
  }

  const float* values;
  long step = 1;
  float copy[STRIP];
};

static void scatter(const float* values, long count, const Operand& operand, char* target) {
  long stride = operand.strides[2];
  if (operand.element_bytes == 4) {
    for (long n = 0; n < count; n++) *reinterpret_cast<float*>(target + n * stride) = values[n];
  } else {
    for (long n = 0; n < count; n++) target[n * stride] = values[n] != 0;
  }
}

// Calls `visit` with the place and the length of each of this thread's strips.
template <class Visit>
INLINE void for_each_strip(Thread thread, const Layout& layout, Visit visit) {
  Range ranges[3] = {{0, layout.sizes[0]}, {0, layout.sizes[1]}, {0, layout.sizes[2]}};
  if (layout.shared_loop >= 0) {
    ranges[layout.shared_loop] = thread.share(layout.sizes[layout.shared_loop]);
  } else if (thread.number > 0) {
    return;
  }
  for (long i = ranges[0].begin; i < ranges[0].end; i++) {
    for (long j = ranges[1].begin; j < ranges[1].end; j++) {
      for (long k = ranges[2].begin; k < ranges[2].end; k += STRIP) {
        visit(i, j, k, smaller(STRIP, ranges[2].end - k));
      }
    }
  }
}

// result = function(a, b, c), of which only the first INPUTS are read.
template <int INPUTS, class Function>
INLINE void map(Thread thread, const Layout& layout, Function function) {
  for_each_strip(thread, layout, [&](long i, long j, long k, long count) {
    Strip a(layout.inputs[0], i, j, k, count);
    Strip b(layout.inputs[INPUTS > 1 ? 1 : 0], i, j, k, INPUTS > 1 ? count : 0);
    Strip c(layout.inputs[INPUTS > 2 ? 2 : 0], i, j, k, INPUTS > 2 ? count : 0);
    char* target = layout.result.at(i, j, k);
    float buffer[STRIP];
    float* results = layout.result.is_plain() ? reinterpret_cast<float*>(target) : buffer;
    for (long n = 0; n < count; n += LANES) {
      long left = count - n;
      Floats second = INPUTS > 1 ? b.vector(n, left) : 0;
      Floats third = INPUTS > 2 ? c.vector(n, left) : 0;
      store(results + n, function(a.vector(n, left), second, third), left);
    }
    if (results == buffer) scatter(buffer, count, layout.result, target);
  });
}

// result = combine(result, input), where the result is broadcast along the loops that are reduced.
// The layout's second input is the result itself.
template <class Combine>
INLINE void reduce(Thread thread, const Layout& layout, float neutral, Combine combine) {
  if (layout.result.strides[2] != 0) {
    map<2>(thread, layout, [&](Floats a, Floats b, Floats) { return combine(b, a); });
    return;
  }
  for_each_strip(thread, layout, [&](long i, long j, long k, long count) {
    Strip input(layout.inputs[0], i, j, k, count);
    Floats totals = neutral;
    for (long n = 0; n < count; n += LANES) {
      totals = combine(totals, first_lanes(input.vector(n, count - n), count - n, neutral));
    }
    float* target = reinterpret_cast<float*>(layout.result.at(i, j, k));
    *target = combine(Floats(*target), Floats(fold(totals, combine)))[0];
  });
}

INLINE Floats flag(Integers condition) { return condition ? Floats(1) : Floats(0); }

// As in PyTorch, these two give NaN if either number is.
INLINE Floats least(Floats a, Floats b) { return a < b || a != a ? a : b; }
INLINE Floats most(Floats a, Floats b) { return a > b || a != a ? a : b; }

INLINE Floats log(Floats x) {
  for (long lane = 0; lane < LANES; lane++) x[lane] = logf(x[lane]);
  return x;
}

// The kernels' own `exp` stops growing, and an overflow has to show here.
INLINE Floats unbounded_exp(Floats x) {
  return x > 88.0f ? exp(x - 44.0f) * 1.28516001e19f : exp(x);
}

INLINE Floats silu_slope(Floats x) {
  Floats sigmoid = 1.0f / (1.0f + unbounded_exp(-x));
  return sigmoid * (1.0f + x * (1.0f - sigmoid));
}

#define POINTWISE(name, inputs, formula)                                                   \
  void name##_op(Thread thread, const Layout* layout) {                                    \
    map<inputs>(thread, *layout, [](Floats a, Floats b, Floats c) { return formula; });    \
  }                                                                                        \
  EXPORT(name##_op)

#define REDUCTION(name, neutral, formula)                                                  \
  void name##_op(Thread thread, const Layout* layout) {                                    \
    reduce(thread, *layout, neutral, [](Floats a, Floats b) { return formula; });          \
  }                                                                                        \
  EXPORT(name##_op)

POINTWISE(copy, 1, a)
POINTWISE(exp, 1, unbounded_exp(a))
POINTWISE(log, 1, log(a))
POINTWISE(sqrt, 1, __builtin_elementwise_sqrt(a))
POINTWISE(tanh, 1, tanh(a))
POINTWISE(silu, 1, a / (1.0f + unbounded_exp(-a)))
POINTWISE(silu_backward, 2, a * silu_slope(b))
POINTWISE(mul, 2, a * b)
POINTWISE(div, 2, a / b)
POINTWISE(minimum, 2, least(a, b))
POINTWISE(maximum, 2, most(a, b))
POINTWISE(eq, 2, flag(a == b))
POINTWISE(lt, 2, flag(a < b))
POINTWISE(le, 2, flag(a <= b))
POINTWISE(tanh_backward, 2, a * (1.0f - b * b))
POINTWISE(threshold_backward, 3, b <= c ? Floats(0) : a)
POINTWISE(add_product, 3, a + b * c)
POINTWISE(clamp, 3, least(most(a, b), c))
POINTWISE(lerp, 3, a + c * (b - a))
POINTWISE(where, 3, a != 0.0f ? b : c)
REDUCTION(sum, 0, a + b)
REDUCTION(amin, INFINITY, least(a, b))
REDUCTION(amax, -INFINITY, most(a, b))
