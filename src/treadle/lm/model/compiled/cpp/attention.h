// Attention over a tree of tokens, which reads keys and values where they are.
//
// Each token attends to a path of slots from the root. A thread takes a *chunk* of neighbouring
// tokens and one key head, and goes down their paths a block of keys at a time, with a running
// softmax as in flash attention. Within a block, neighbours whose paths agree form a *run*, whose
// queries meet the keys in one product. So prompts, replies and decoding all take the same way.
#pragma once
#include "products.h"

constexpr long KEY_BLOCK = 128;
// A chunk has a query for each of its tokens and each head that shares the key head.
constexpr long CHUNK_QUERIES = 192;
constexpr long MAX_HEAD_DIM = 256;

// One layer's inputs. Keys and values have a row for each slot, and queries one for each token.
struct Attention {
  Matrix<Scalar> queries;
  Matrix<Scalar> keys;
  Matrix<Scalar> values;
  const long* slots;   // all paths, end to end
  Matrix<long> paths;  // for each token, where its path starts in `slots`, and its length
  long key_heads;
  float scale;
  long window;    // 0 for none
  float softcap;  // 0 for none

  long key_dim() const { return keys.columns / key_heads; }
  long value_dim() const { return values.columns / key_heads; }
  long heads_per_key() const { return queries.columns / keys.columns; }
  const long* path(long token) const { return slots + paths[token][0]; }
  long length(long token) const { return paths[token][1]; }
  long first_seen(long token) const { return window ? larger(0L, length(token) - window) : 0; }
};

// Neighbouring tokens that see the same keys of a block, or a first part of those.
struct Run {
  long first_token;
  long tokens;
  long first_key;  // as a depth in the tree
  long keys;
  const long* slots;
};

// Calls `visit` with each run of a chunk's tokens, block by block from the root.
template <class Visit>
INLINE void for_each_run(const Attention& layer, Range chunk, Visit visit) {
  long longest = 0;
  for (long token = chunk.begin; token < chunk.end; token++) {
    longest = larger(longest, layer.length(token));
  }
  for (long first_key = 0; first_key < longest; first_key += KEY_BLOCK) {
    Run run = {};
    for (long token = chunk.begin; token < chunk.end; token++) {
      long keys = smaller(KEY_BLOCK, layer.length(token) - first_key);
      bool sees_block = keys > 0 && layer.first_seen(token) < first_key + KEY_BLOCK;
      const long* slots = layer.path(token) + first_key;
      // In a tree, paths that meet in a slot agree in all slots before it.
      long last_common = smaller(keys, run.keys) - 1;
      bool joins = sees_block && run.tokens && slots[last_common] == run.slots[last_common];
      if (run.tokens && !joins) {
        visit(run);
        run = {};
      }
      if (!sees_block) continue;
      if (!joins) run = {token, 0, first_key, 0, slots};
      if (keys > run.keys) {
        run.keys = keys;
        run.slots = slots;
      }
      run.tokens++;
    }
    if (run.tokens) visit(run);
  }
}

// Returns a run's rows of one key head's columns.
template <class T>
INLINE Matrix<T> rows_of(const Run& run, Matrix<T> by_slot, long key_head, long dim) {
  return by_slot.slice_columns(key_head * dim, dim).select_rows(run.slots, run.keys);
}

// Slots are scattered, so the processor cannot foresee which are read next.
INLINE void prefetch(const Matrix<Scalar>& matrix) {
  for (long row = 0; row < matrix.rows; row++) {
    for (long i = 0; i < matrix.columns; i += CACHE_LINE_BYTES / sizeof(Scalar)) {
      __builtin_prefetch(matrix[row] + i);
    }
  }
}

// Copies a chunk's heads of one key head out of [tokens, heads * dim], as a row for each query.
static Matrix<Scalar> gather_queries(Matrix<Scalar> by_token, Range chunk, long key_head,
                                     long heads, long dim, Scalar* buffer) {
  long width = heads * dim;
  for (long token = chunk.begin; token < chunk.end; token++) {
    __builtin_memcpy(buffer + (token - chunk.begin) * width, by_token[token] + key_head * width,
                     width * sizeof(Scalar));
  }
  return {buffer, (chunk.end - chunk.begin) * heads, dim, dim};
}

INLINE void store_scaled(Scalar* target, const float* source, long count, float scale) {
  for (long i = 0; i < count; i += LANES) {
    store(target + i, load(source + i, count - i) * scale, count - i);
  }
}

INLINE Floats capped(Floats scores, float softcap) {
  return softcap ? tanh(scores / softcap) * softcap : scores;
}

// The softmax of one query over the keys so far.
struct RunningSoftmax {
  float largest = -INFINITY;
  float sum = 0;  // of exp(score - largest)

  // Turns a block's scores into weights, which are zero outside of `seen`. Returns the factor by
  // which earlier weights shrink.
  INLINE float add(float* scores, long keys, Range seen, float softcap, Scalar* weights) {
    Floats highest = largest;
    for (long key = 0; key < keys; key += LANES) {
      Integers numbers = lane_numbers() + int(key);
      auto is_seen = numbers >= int(seen.begin) && numbers < int(seen.end);
      Floats masked = is_seen ? capped(load(scores + key), softcap) : Floats(-INFINITY);
      store(scores + key, masked);
      highest = larger(highest, masked);
    }
    float new_largest = largest_of(highest);
    float shrinkage = exp(Floats(largest - new_largest))[0];
    Floats sums = 0;
    for (long key = 0; key < keys; key += LANES) {
      Floats exponentials = exp(load(scores + key) - new_largest);
      store(weights + key, exponentials);
      sums += exponentials;
    }
    largest = new_largest;
    sum = sum * shrinkage + sum_of(sums);
    return shrinkage;
  }
};

static void attend_chunk(const Attention& layer, Range chunk, long key_head, Matrix<Scalar> result,
                         Matrix<float> log_sums) {
  SCRATCH Scalar query_buffer[CHUNK_QUERIES * MAX_HEAD_DIM];
  SCRATCH float output_buffer[CHUNK_QUERIES * MAX_HEAD_DIM];
  SCRATCH float score_buffer[CHUNK_QUERIES * KEY_BLOCK];
  SCRATCH Scalar weight_buffer[CHUNK_QUERIES * KEY_BLOCK];
  RunningSoftmax softmaxes[CHUNK_QUERIES];

  long heads = layer.heads_per_key();
  long key_dim = layer.key_dim();
  long dim = layer.value_dim();
  Matrix<Scalar> queries =
      gather_queries(layer.queries, chunk, key_head, heads, key_dim, query_buffer);
  Matrix<float> outputs = {output_buffer, queries.rows, dim, dim};
  __builtin_memset(output_buffer, 0, queries.rows * dim * sizeof(float));

  for_each_run(layer, chunk, [&](const Run& run) {
    long first = (run.first_token - chunk.begin) * heads;
    long count = run.tokens * heads;
    Matrix<Scalar> keys = rows_of(run, layer.keys, key_head, key_dim);
    Matrix<Scalar> values = rows_of(run, layer.values, key_head, dim);
    prefetch(keys);
    prefetch(values);

    Matrix<float> scores = {score_buffer, count, run.keys, KEY_BLOCK};
    Matrix<Scalar> weights = {weight_buffer, count, run.keys, KEY_BLOCK};
    multiply(queries.slice_rows(first, count), transposed(keys), scores, {.scale = layer.scale});
    for (long query = 0; query < count; query++) {
      long token = run.first_token + query / heads;
      Range seen = {layer.first_seen(token) - run.first_key,
                    smaller(run.keys, layer.length(token) - run.first_key)};
      float shrinkage = softmaxes[first + query].add(scores[query], run.keys, seen, layer.softcap,
                                                     weights[query]);
      float* output = outputs[first + query];
      for (long i = 0; i < dim; i += LANES) {
        store(output + i, load(output + i, dim - i) * shrinkage, dim - i);
      }
    }
    multiply(weights, plain(values), outputs.slice_rows(first, count), {.adds = true});
  });

  for (long query = 0; query < queries.rows; query++) {
    long token = chunk.begin + query / heads;
    long head = key_head * heads + query % heads;
    RunningSoftmax softmax = softmaxes[query];
    store_scaled(result[token] + head * dim, outputs[query], dim, 1 / softmax.sum);
    if (log_sums.data) log_sums[token][head] = softmax.largest + logf(softmax.sum);
  }
}

// `log_sums` [tokens, heads] are for the backward pass, and may be None.
void attention(Thread thread, Matrix<Scalar> queries, Matrix<Scalar> keys, Matrix<Scalar> values,
               const long* slots, Matrix<long> paths, long key_heads, float scale, long window,
               float softcap, Matrix<Scalar> result, Matrix<float> log_sums) {
  Attention layer = {queries, keys, values, slots, paths, key_heads, scale, window, softcap};
  // Every thread gets equally many chunks, however few the tokens.
  long chunks = divide_rounding_up(queries.rows, CHUNK_QUERIES / layer.heads_per_key());
  chunks = divide_rounding_up(chunks, thread.count) * thread.count;
  for (long chunk = 0; chunk < chunks; chunk++) {
    for (long key_head = 0; key_head < key_heads; key_head++) {
      // Deeper tokens cost more, so the threads take turns.
      if ((chunk + key_head) % thread.count != thread.number) continue;
      attend_chunk(layer, Thread{chunk, chunks}.share(queries.rows), key_head, result, log_sums);
    }
  }
}
EXPORT(attention)
