// The softmax over the vocabulary, for learning and for sampling. Logits are float32.
#pragma once
#include "kernel.h"

INLINE Floats load_logits(const float* logits, long count) {
  return first_lanes(load(logits, count), count, -INFINITY);
}

INLINE float largest_logit(const float* logits, long count) {
  Floats highest = -INFINITY;
  for (long i = 0; i < count; i += LANES) {
    highest = larger(highest, load_logits(logits + i, count - i));
  }
  return largest_of(highest);
}

// Returns the sum of exp(logit - largest). A logit that is not a number shows in it.
INLINE float sum_of_exponentials(const float* logits, long count, float largest) {
  Floats sums = 0;
  for (long i = 0; i < count; i += LANES) {
    sums += exp(load_logits(logits + i, count - i) - largest);
  }
  return sum_of(sums);
}

// Writes each row's logsumexp into a column.
void log_sum_exp(Thread thread, Matrix<float> logits, Matrix<float> log_sums) {
  Range share = thread.share(logits.rows);
  for (long row = share.begin; row < share.end; row++) {
    float largest = largest_logit(logits[row], logits.columns);
    *log_sums[row] = largest + logf(sum_of_exponentials(logits[row], logits.columns, largest));
  }
}
EXPORT(log_sum_exp)

// Writes each row's probabilities times its factor, given the logsumexp of the whole vocabulary.
void scaled_probabilities(Thread thread, Matrix<float> logits, const float* log_sums,
                          const float* factors, Matrix<Scalar> result) {
  Range share = thread.share(logits.rows);
  for (long row = share.begin; row < share.end; row++) {
    for (long i = 0; i < logits.columns; i += LANES) {
      long count = logits.columns - i;
      store(result[row] + i, exp(load(logits[row] + i, count) - log_sums[row]) * factors[row],
            count);
    }
  }
}
EXPORT(scaled_probabilities)

// Returns the first of the weights at which their running sum reaches `point`, and takes the sum of
// those before it off `point`. If rounding leaves the sum short, that is the last that is not zero.
template <class Weight>
INLINE long find_point(long count, double& point, Weight weight_of) {
  long last_possible = 0;
  for (long i = 0; i < count; i++) {
    float weight = weight_of(i);
    if (!(weight > 0)) continue;
    if (weight >= point) return i;
    point -= weight;
    last_possible = i;
  }
  point = INFINITY;
  return last_possible;
}

// Draws a token from each row by a uniform number in [0, 1), or without `draws` takes the
// likeliest. `results` is [2, rows]: the tokens, and their probabilities.
void draw(Thread thread, Matrix<float> logits, const double* draws, Matrix<float> results) {
  // The vocabulary is searched in two steps: first the block, and then the token within it.
  constexpr long MAX_BLOCKS = 256;
  long vocabulary = logits.columns;
  long block_size = divide_rounding_up(vocabulary, MAX_BLOCKS * LANES) * LANES;
  long blocks = divide_rounding_up(vocabulary, block_size);

  Range share = thread.share(logits.rows);
  for (long row = share.begin; row < share.end; row++) {
    const float* own = logits[row];
    float largest = largest_logit(own, vocabulary);
    auto weight_of = [&](long token) { return exp(Floats(own[token] - largest))[0]; };
    auto size_of = [&](long block) { return smaller(block_size, vocabulary - block * block_size); };
    float block_sums[MAX_BLOCKS];
    double total = 0;
    for (long block = 0; block < blocks; block++) {
      block_sums[block] = sum_of_exponentials(own + block * block_size, size_of(block), largest);
      total += block_sums[block];
    }

    long token = 0;
    if (draws) {
      double point = (1 - draws[row]) * total;
      long block = find_point(blocks, point, [&](long block) { return block_sums[block]; });
      long first = block * block_size;
      token =
          first + find_point(size_of(block), point, [&](long i) { return weight_of(first + i); });
    } else {
      while (token < vocabulary - 1 && own[token] != largest) token++;
    }
    results[0][row] = token;
    results[1][row] = weight_of(token) / total;
  }
}
EXPORT(draw)
