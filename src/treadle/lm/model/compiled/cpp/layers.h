// What lies between a layer's matrix products. Each kernel takes a row for each token.
#pragma once
#include "kernel.h"

// Returns one over the root of the mean square.
INLINE float inverse_rms(const Scalar* x, long width, float epsilon) {
  Floats squares = 0;
  for (long i = 0; i < width; i += LANES) {
    Floats values = load(x + i, width - i);
    squares += values * values;
  }
  return 1 / __builtin_sqrtf(sum_of(squares) / width + epsilon);
}

// RMSNorm, with `offset` added to the weight. A row that is several times as long as the weight is
// normalised in parts, such as heads. `result` may be `x`.
void rms_norm(Thread thread, Matrix<Scalar> x, Matrix<Scalar> weight, float offset, float epsilon,
              Matrix<Scalar> result) {
  long width = weight.columns;
  Range share = thread.share(x.rows);
  for (long row = share.begin; row < share.end; row++) {
    for (long first = 0; first < x.columns; first += width) {
      const Scalar* part = x[row] + first;
      float scale = inverse_rms(part, width, epsilon);
      for (long i = 0; i < width; i += LANES) {
        long count = width - i;
        Floats factors = load(weight.data + i, count) + offset;
        store(result[row] + first + i, load(part + i, count) * scale * factors, count);
      }
    }
  }
}
EXPORT(rms_norm)

// The weight's gradient is added to the rows of `grad_weights`, one for each block of tokens. Its
// sum then does not depend on the number of threads.
void rms_norm_backward(Thread thread, Matrix<Scalar> x, const Scalar* weight, float epsilon,
                       Matrix<Scalar> grad_result, Matrix<Scalar> grad_x,
                       Matrix<float> grad_weights) {
  long width = x.columns;
  Range share = thread.share(grad_weights.rows);
  for (long block = share.begin; block < share.end; block++) {
    float* grad_weight = grad_weights[block];
    Range rows = Thread{block, grad_weights.rows}.share(x.rows);
    for (long row = rows.begin; row < rows.end; row++) {
      float scale = inverse_rms(x[row], width, epsilon);
      Floats products = 0;
      for (long i = 0; i < width; i += LANES) {
        long count = width - i;
        Floats product = load(grad_result[row] + i, count) * load(x[row] + i, count) * scale;
        store(grad_weight + i, load(grad_weight + i, count) + product, count);
        products += product * load(weight + i, count);
      }
      // The norm ignores the length of x, so the gradient has no part along x.
      float along_x = sum_of(products) * scale / width;
      for (long i = 0; i < width; i += LANES) {
        long count = width - i;
        Floats weighted = load(grad_result[row] + i, count) * load(weight + i, count);
        store(grad_x[row] + i, (weighted - load(x[row] + i, count) * along_x) * scale, count);
      }
    }
  }
}
EXPORT(rms_norm_backward)

// result = activation(gate) * up. The activation is x * sigmoid(linear * x + cubic * x^3), which
// covers both SiLU and the tanh form of GELU.
void gated_activation(Thread thread, Matrix<Scalar> gate, Matrix<Scalar> up, float linear,
                      float cubic, Matrix<Scalar> result) {
  Range share = thread.share(gate.rows);
  for (long row = share.begin; row < share.end; row++) {
    for (long i = 0; i < gate.columns; i += LANES) {
      long count = gate.columns - i;
      Floats x = load(gate[row] + i, count);
      Floats activation = x * sigmoid(x * (linear + cubic * x * x));
      store(result[row] + i, activation * load(up[row] + i, count), count);
    }
  }
}
EXPORT(gated_activation)

void gated_activation_backward(Thread thread, Matrix<Scalar> gate, Matrix<Scalar> up, float linear,
                               float cubic, Matrix<Scalar> grad_result, Matrix<Scalar> grad_gate,
                               Matrix<Scalar> grad_up) {
  Range share = thread.share(gate.rows);
  for (long row = share.begin; row < share.end; row++) {
    for (long i = 0; i < gate.columns; i += LANES) {
      long count = gate.columns - i;
      Floats x = load(gate[row] + i, count);
      Floats openness = sigmoid(x * (linear + cubic * x * x));
      Floats slope = openness * (1.0f + x * (1.0f - openness) * (linear + 3 * cubic * x * x));
      Floats grad = load(grad_result[row] + i, count);
      store(grad_gate[row] + i, grad * load(up[row] + i, count) * slope, count);
      store(grad_up[row] + i, grad * x * openness, count);
    }
  }
}
EXPORT(gated_activation_backward)

// Rotary position embedding, in place. It turns as many numbers of each head as `cos` has columns,
// and rounds where transformers' Llama does, which keeps the keys close to the learner's.
void rotate(Thread thread, Matrix<Scalar> x, long head_dim, Matrix<Scalar> cos,
            Matrix<Scalar> sin) {
  long half = cos.columns / 2;
  Range share = thread.share(x.rows);
  for (long row = share.begin; row < share.end; row++) {
    for (long i = 0; i < half; i += LANES) {
      long count = half - i;
      // The second halves of the tables repeat the first.
      Floats cosines = load(cos[row] + i, count);
      Floats sines = load(sin[row] + i, count);
      for (long first = 0; first < x.columns; first += head_dim) {
        Scalar* head = x[row] + first;
        Floats a = load(head + i, count);
        Floats b = load(head + half + i, count);
        store(head + i, rounded(a * cosines) - rounded(b * sines), count);
        store(head + half + i, rounded(b * cosines) + rounded(a * sines), count);
      }
    }
  }
}
EXPORT(rotate)

// total += update.
void add(Thread thread, Matrix<Scalar> total, Matrix<Scalar> update) {
  Range share = thread.share(total.rows);
  for (long row = share.begin; row < share.end; row++) {
    for (long i = 0; i < total.columns; i += LANES) {
      long count = total.columns - i;
      store(total[row] + i, load(total[row] + i, count) + load(update[row] + i, count), count);
    }
  }
}
EXPORT(add)

// cache[slots] = rows.
void write_to_cache(Thread thread, Matrix<Scalar> rows, const long* slots, Matrix<Scalar> cache) {
  Range share = thread.share(rows.rows);
  for (long row = share.begin; row < share.end; row++) {
    __builtin_memcpy(cache[slots[row]], rows[row], rows.columns * sizeof(Scalar));
  }
}
EXPORT(write_to_cache)
