// The gradients of `attention`. It goes over the same chunks and runs, and computes the weights
// again from the forward pass's `log_sums`. Here scores have a row for each key and a column for
// each query, which is the layout that the gradients of keys and values need.
#pragma once
#include "attention.h"

struct AttentionGradients {
  Matrix<Scalar> result;
  Matrix<float> log_sums;
  Matrix<Scalar> grad_result;
  Matrix<Scalar> grad_queries;
  Matrix<float> grad_keys;  // by slot; they are added to
  Matrix<float> grad_values;
};

// What the softmax's gradient needs to know of each query. A vector may be read past the last.
struct QueryFacts {
  float log_sum[CHUNK_QUERIES + LANES];
  float mean_grad[CHUNK_QUERIES + LANES];  // of the weights' gradients, under the weights
  float first_seen[CHUNK_QUERIES + LANES];
  float length[CHUNK_QUERIES + LANES];
};

INLINE float dot(const Scalar* a, const Scalar* b, long count) {
  Floats sums = 0;
  for (long i = 0; i < count; i += LANES) sums += load(a + i, count - i) * load(b + i, count - i);
  return sum_of(sums);
}

// Writes a run's weights and the gradients of its scores. All matrices are [keys, queries].
INLINE void softmax_backward(const Attention& layer, const Run& run, const QueryFacts& facts,
                             long first_query, Matrix<float> scores, Matrix<float> grad_weights,
                             Matrix<Scalar> weights, Matrix<Scalar> grad_scores) {
  for (long query = 0; query < scores.columns; query += LANES) {
    long at = first_query + query;
    Floats log_sum = load(facts.log_sum + at);
    Floats mean_grad = load(facts.mean_grad + at);
    Floats first_seen = load(facts.first_seen + at);
    Floats length = first_lanes(load(facts.length + at), scores.columns - query, 0);
    for (long key = 0; key < run.keys; key++) {
      float depth = run.first_key + key;
      auto is_seen = first_seen <= depth && depth < length;
      Floats score = capped(load(scores[key] + query), layer.softcap);
      Floats weight = exp(score - log_sum);
      Floats grad = weight * (load(grad_weights[key] + query) - mean_grad) * layer.scale;
      if (layer.softcap) grad *= 1.0f - (score / layer.softcap) * (score / layer.softcap);
      store(weights[key] + query, is_seen ? weight : Floats(0));
      store(grad_scores[key] + query, is_seen ? grad : Floats(0));
    }
  }
}

static void attend_chunk_backward(const Attention& layer, const AttentionGradients& gradients,
                                  Range chunk, long key_head) {
  SCRATCH Scalar query_buffer[CHUNK_QUERIES * MAX_HEAD_DIM];
  SCRATCH Scalar grad_output_buffer[CHUNK_QUERIES * MAX_HEAD_DIM];
  SCRATCH float grad_query_buffer[CHUNK_QUERIES * MAX_HEAD_DIM];
  SCRATCH float float_buffers[2][KEY_BLOCK * CHUNK_QUERIES];
  SCRATCH Scalar scalar_buffers[3][KEY_BLOCK * CHUNK_QUERIES];

  long heads = layer.heads_per_key();
  long key_dim = layer.key_dim();
  long dim = layer.value_dim();
  Matrix<Scalar> all_queries =
      gather_queries(layer.queries, chunk, key_head, heads, key_dim, query_buffer);
  Matrix<Scalar> all_grad_outputs =
      gather_queries(gradients.grad_result, chunk, key_head, heads, dim, grad_output_buffer);
  Matrix<float> grad_queries = {grad_query_buffer, all_queries.rows, key_dim, key_dim};
  __builtin_memset(grad_query_buffer, 0, all_queries.rows * key_dim * sizeof(float));

  QueryFacts facts = {};
  for (long query = 0; query < all_queries.rows; query++) {
    long token = chunk.begin + query / heads;
    long head = key_head * heads + query % heads;
    facts.log_sum[query] = gradients.log_sums[token][head];
    facts.mean_grad[query] =
        dot(all_grad_outputs[query], gradients.result[token] + head * dim, dim);
    facts.first_seen[query] = layer.first_seen(token);
    facts.length[query] = layer.length(token);
  }

  for_each_run(layer, chunk, [&](const Run& run) {
    long first = (run.first_token - chunk.begin) * heads;
    long count = run.tokens * heads;
    Matrix<Scalar> queries = all_queries.slice_rows(first, count);
    Matrix<Scalar> grad_outputs = all_grad_outputs.slice_rows(first, count);
    Matrix<Scalar> keys = rows_of(run, layer.keys, key_head, key_dim);
    Matrix<Scalar> values = rows_of(run, layer.values, key_head, dim);

    Matrix<float> scores = {float_buffers[0], run.keys, count, CHUNK_QUERIES};
    Matrix<float> grad_weights = {float_buffers[1], run.keys, count, CHUNK_QUERIES};
    Matrix<Scalar> weights = {scalar_buffers[0], run.keys, count, CHUNK_QUERIES};
    Matrix<Scalar> grad_scores = {scalar_buffers[1], run.keys, count, CHUNK_QUERIES};
    multiply(keys, transposed(queries), scores, {.scale = layer.scale});
    multiply(values, transposed(grad_outputs), grad_weights);
    softmax_backward(layer, run, facts, first, scores, grad_weights, weights, grad_scores);

    Finish add = {.adds = true};
    multiply(weights, plain(grad_outputs), rows_of(run, gradients.grad_values, key_head, dim), add);
    multiply(grad_scores, plain(queries), rows_of(run, gradients.grad_keys, key_head, key_dim),
             add);
    Matrix<Scalar> by_query = {scalar_buffers[2], count, KEY_BLOCK, KEY_BLOCK};
    transpose_into(grad_scores, by_query);
    multiply(by_query.slice_columns(0, run.keys), plain(keys),
             grad_queries.slice_rows(first, count), add);
  });

  for (long query = 0; query < all_queries.rows; query++) {
    long token = chunk.begin + query / heads;
    long head = key_head * heads + query % heads;
    store_scaled(gradients.grad_queries[token] + head * key_dim, grad_queries[query], key_dim, 1);
  }
}

// Many chunks add to the same key's gradient. So `grad_cache` holds several copies of
// [slots, keys and then values], which start at zero, and which the caller adds up. One thread at a
// time has a copy's key head, so the sums do not depend on the threads.
void attention_backward(Thread thread, Matrix<Scalar> queries, Matrix<Scalar> keys,
                        Matrix<Scalar> values, const long* slots, Matrix<long> paths,
                        long key_heads, float scale, long window, float softcap,
                        Matrix<Scalar> result, Matrix<float> log_sums, Matrix<Scalar> grad_result,
                        Matrix<Scalar> grad_queries, Matrix<float> grad_cache) {
  Attention layer = {queries, keys, values, slots, paths, key_heads, scale, window, softcap};
  long copies = grad_cache.rows / keys.rows;
  long chunks = divide_rounding_up(queries.rows, CHUNK_QUERIES / layer.heads_per_key());
  Range share = thread.share(copies * key_heads);
  for (long task = share.begin; task < share.end; task++) {
    long copy = task % copies;
    Matrix<float> own = grad_cache.slice_rows(copy * keys.rows, keys.rows);
    AttentionGradients gradients = {result, log_sums, grad_result, grad_queries,
                                    own.slice_columns(0, keys.columns),
                                    own.slice_columns(keys.columns, values.columns)};
    for (long chunk = copy; chunk < chunks; chunk += copies) {
      Range tokens = Thread{chunk, chunks}.share(queries.rows);
      attend_chunk_backward(layer, gradients, tokens, task / copies);
    }
  }
}
EXPORT(attention_backward)
