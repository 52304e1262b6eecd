// Matrix products: result [rows, columns] = left [rows, depth] x right [depth, columns].
//
// A few columns of `right` at a time are copied into a *panel*, in the order in which they are
// read. A *tile* of the result, a few rows by those columns, is then summed in registers. `left`
// is read where it is. No sum depends on the other rows or on the number of threads, so a token
// gets the same result in any batch.
#pragma once
#include "kernel.h"

// A tile's sums take 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
constexpr long TILE_ROWS = 6;
constexpr long PANEL_VECTORS = LANES / 4;
constexpr long PANEL_COLUMNS = PANEL_VECTORS * LANES;
// A panel holds so many words of each column, which keeps it in the second-level cache.
constexpr long PANEL_WORDS = 1024;
constexpr long PANEL_DEPTH = PANEL_WORDS * SCALARS_PER_WORD;
// The most rows that one copy of a panel serves.
constexpr long BLOCK_ROWS = 768;
constexpr long CACHE_LINE_BYTES = 64;

using Panel = Words[PANEL_WORDS][PANEL_VECTORS];
using TileRow = Floats[PANEL_VECTORS];

// The right operand. A layer's weight is stored transposed, as [columns, depth].
struct RightOperand {
  Matrix<Scalar> stored;
  bool is_transposed;

  long depth() const { return is_transposed ? stored.columns : stored.rows; }
  long columns() const { return is_transposed ? stored.rows : stored.columns; }

  RightOperand slice(long first_depth, long depth, long first_column, long columns) const {
    if (is_transposed) {
      return {stored.slice_rows(first_column, columns).slice_columns(first_depth, depth), true};
    }
    return {stored.slice_rows(first_depth, depth).slice_columns(first_column, columns), false};
  }
};

inline RightOperand plain(Matrix<Scalar> matrix) { return {matrix, false}; }
inline RightOperand transposed(Matrix<Scalar> matrix) { return {matrix, true}; }

// What is done with the sums: result = scale * sums + bias, or result += that.
struct Finish {
  bool adds = false;
  float scale = 1;
  const Scalar* bias = nullptr;
};

// Memory that will be read soon. Tiles fetch it while they compute, which hides the wait for it.
struct Upcoming {
  const char* next = nullptr;
  const char* end = nullptr;
};

// Returns a word for each of LANES columns. In bfloat16 a word spans two rows.
INLINE Words load_column_words(const Scalar* row, const Scalar* next_row, long columns) {
  long bytes = columns * sizeof(Scalar);
  if constexpr (SCALARS_PER_WORD == 1) return load_bytes<Words>(row, bytes);
  return widen(load_bytes<Halves>(row, bytes)) | widen(load_bytes<Halves>(next_row, bytes)) << 16;
}

// Returns where a row's `column` is, or zeros for a row past the last.
INLINE const Scalar* place_or_zeros(const Matrix<Scalar>& matrix, long row, long column) {
  static const Scalar ZEROS[PANEL_COLUMNS] = {};
  return row < matrix.rows ? matrix[row] + column : ZEROS;
}

static void pack_plain(Matrix<Scalar> part, long vectors, Panel& panel) {
  constexpr long ROWS_AHEAD = 16;
  for (long row = 0; row < part.rows; row += SCALARS_PER_WORD) {
    const Scalar* first = part[row];
    const Scalar* second = place_or_zeros(part, row + 1, 0);
    Words* words = panel[row / SCALARS_PER_WORD];
    if (part.columns < PANEL_COLUMNS) {
      for (long at = 0; at < vectors * LANES; at += LANES) {
        words[at / LANES] = load_column_words(first + at, second + at, part.columns - at);
      }
      continue;
    }
#pragma unroll
    for (long at = 0; at < PANEL_COLUMNS; at += LANES) {
      // Rows are far apart, so the processor would not fetch them ahead by itself.
      if (!part.index) {
        __builtin_prefetch(part[row + ROWS_AHEAD + at / LANES % SCALARS_PER_WORD] + at);
      }
      words[at / LANES] = load_column_words(first + at, second + at, LANES);
    }
  }
}

static void pack_transposed(Matrix<Scalar> part, long vectors, Panel& panel) {
  long row_bytes = part.columns * sizeof(Scalar);
  for (long vector = 0; vector < vectors; vector++) {
    const char* rows[LANES];
    for (long lane = 0; lane < LANES; lane++) {
      // Lanes past the end repeat the last row. Their results are never stored.
      long row = smaller(vector * LANES + lane, part.rows - 1);
      rows[lane] = reinterpret_cast<const char*>(part[row]);
    }
    for (long word = 0; 4 * word < row_bytes; word += LANES) {
      long bytes = row_bytes - 4 * word;
      Words square[LANES];
      if (bytes >= long(sizeof(Words))) {
#pragma unroll
        for (long lane = 0; lane < LANES; lane++) {
          square[lane] = load_bytes<Words>(rows[lane] + 4 * word, sizeof(Words));
        }
      } else {
        Words remainders[LANES] = {};
        for (long lane = 0; lane < LANES; lane++) {
          copy_remainder(&remainders[lane], rows[lane] + 4 * word, bytes);
        }
#pragma unroll
        for (long lane = 0; lane < LANES; lane++) square[lane] = remainders[lane];
      }
      transpose_words(square);
#pragma unroll
      for (long lane = 0; lane < LANES; lane++) panel[word + lane][vector] = square[lane];
    }
  }
}

// Computes one tile. Unless it `continues` earlier sums, they start at zero.
template <int ROWS, int VECTORS>
static void sum_tile(const Matrix<Scalar>& left, long first_row, const Panel& panel, bool continues,
                     TileRow* tile, Upcoming& upcoming) {
  const unsigned* rows[ROWS];
  Floats sums[ROWS][VECTORS];
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    rows[row] = reinterpret_cast<const unsigned*>(left[first_row + row]);
#pragma unroll
    for (int vector = 0; vector < VECTORS; vector++) {
      sums[row][vector] = continues ? tile[row][vector] : 0;
    }
  }

  long words = divide_rounding_up(left.columns, SCALARS_PER_WORD);
  const char* next = upcoming.next;
  const char* end = upcoming.end;
#pragma nounroll
  for (long word = 0; word < words; word++) {
    if (next < end) {
      __builtin_prefetch(next, 0, 2);
      next += CACHE_LINE_BYTES;
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      Words repeated = rows[row][word];
#pragma unroll
      for (int vector = 0; vector < VECTORS; vector++) {
        sums[row][vector] = add_products(sums[row][vector], repeated, panel[word][vector]);
      }
    }
  }
  upcoming.next = next;

#pragma unroll
  for (int row = 0; row < ROWS; row++) {
#pragma unroll
    for (int vector = 0; vector < VECTORS; vector++) tile[row][vector] = sums[row][vector];
  }
}

// By the tile's rows less one. The last panel of a matrix may be half as wide.
template <int VECTORS>
constexpr decltype(&sum_tile<1, 1>) TILE_FUNCTIONS[TILE_ROWS] = {
    sum_tile<1, VECTORS>, sum_tile<2, VECTORS>, sum_tile<3, VECTORS>,
    sum_tile<4, VECTORS>, sum_tile<5, VECTORS>, sum_tile<6, VECTORS>};

template <class T>
INLINE void store_tile(const TileRow* tile, const Matrix<T>& result, const Finish& finish) {
  for (long row = 0; row < result.rows; row++) {
    T* target = result[row];
    for (long column = 0; column < result.columns; column += LANES) {
      long count = result.columns - column;
      Floats values = tile[row][column / LANES] * finish.scale;
      if (finish.bias) values += load(finish.bias + column, count);
      if (finish.adds) {
        // It rounds as a product and a separate addition would.
        if constexpr (sizeof(T) == 2) values = rounded(values);
        values += load(target + column, count);
      }
      store(target + column, values, count);
    }
  }
}

// Computes a result of up to BLOCK_ROWS by PANEL_COLUMNS.
template <class T>
static void multiply_panel(Matrix<Scalar> left, RightOperand right, Matrix<T> result, Finish finish,
                           Upcoming upcoming) {
  SCRATCH Panel panel;
  SCRATCH TileRow partial_sums[BLOCK_ROWS];
  bool is_narrow = 2 * result.columns <= PANEL_COLUMNS;
  long vectors = is_narrow ? PANEL_VECTORS / 2 : PANEL_VECTORS;
  auto functions = is_narrow ? TILE_FUNCTIONS<PANEL_VECTORS / 2> : TILE_FUNCTIONS<PANEL_VECTORS>;
  // The rows are dealt out evenly, because a tile of one or two rows is slow.
  long tiles = divide_rounding_up(result.rows, TILE_ROWS);
  long fewest_rows = result.rows / tiles;
  long taller_tiles = result.rows % tiles;

  long depth = right.depth();
  for (long first = 0; first < depth; first += PANEL_DEPTH) {
    long count = smaller(PANEL_DEPTH, depth - first);
    Matrix<Scalar> part = right.slice(first, count, 0, result.columns).stored;
    if (right.is_transposed) {
      pack_transposed(part, vectors, panel);
    } else {
      pack_plain(part, vectors, panel);
    }

    Matrix<Scalar> left_part = left.slice_columns(first, count);
    long row = 0;
    for (long number = 0; number < tiles; number++) {
      long rows = fewest_rows + (number < taller_tiles);
      TileRow* tile = depth > PANEL_DEPTH ? partial_sums + row : partial_sums;
      functions[rows - 1](left_part, row, panel, first > 0, tile, upcoming);
      if (first + count == depth) store_tile(tile, result.slice_rows(row, rows), finish);
      row += rows;
    }
  }
}

// Computes a result of up to BLOCK_ROWS rows, in this thread.
//
// In bfloat16, a row of `left` is read in whole words. So an odd depth needs a zero after each row.
template <class T>
static void multiply(Matrix<Scalar> left, RightOperand right, Matrix<T> result,
                     Finish finish = {}) {
  long depth = right.depth();
  for (long column = 0; column < result.columns; column += PANEL_COLUMNS) {
    long count = smaller(PANEL_COLUMNS, result.columns - column);
    long following = smaller(PANEL_COLUMNS, result.columns - column - count);
    Upcoming upcoming;
    if (right.is_transposed && !right.stored.index && following > 0) {
      upcoming.next = reinterpret_cast<const char*>(right.stored[column + count]);
      upcoming.end = upcoming.next + following * right.stored.row_stride * sizeof(Scalar);
    }
    multiply_panel(left, right.slice(0, depth, column, count), result.slice_columns(column, count),
                   finish, upcoming);
    if (finish.bias) finish.bias += count;
  }
}

// Computes this thread's share of a result. Work is shared out in halves of panels.
template <class T>
static void multiply_share(Thread thread, Matrix<Scalar> left, RightOperand right, Argument target,
                           Finish finish) {
  constexpr long UNIT = PANEL_COLUMNS / 2;
  Matrix<T> result;
  read(target, result);
  long blocks = divide_rounding_up(result.rows, BLOCK_ROWS);
  long units = divide_rounding_up(result.columns, UNIT);
  Range share = thread.share(blocks * units);
  for (long block = 0; block < blocks; block++) {
    long first_column = larger(0L, share.begin - block * units) * UNIT;
    long columns = smaller(result.columns, (share.end - block * units) * UNIT) - first_column;
    if (columns <= 0) continue;
    long first_row = result.rows * block / blocks;
    long rows = result.rows * (block + 1) / blocks - first_row;
    Finish block_finish = finish;
    if (finish.bias) block_finish.bias += first_column;
    multiply(left.slice_rows(first_row, rows), right.slice(0, right.depth(), first_column, columns),
             result.slice_rows(first_row, rows).slice_columns(first_column, columns), block_finish);
  }
}

// The result may be float32 or `Scalar`.
void product(Thread thread, Matrix<Scalar> left, Matrix<Scalar> right, bool is_transposed,
             Argument result, bool adds, float scale, const Scalar* bias) {
  Finish finish = {adds, scale, bias};
  if (result.element_bytes == sizeof(float)) {
    multiply_share<float>(thread, left, {right, is_transposed}, result, finish);
  } else {
    multiply_share<Scalar>(thread, left, {right, is_transposed}, result, finish);
  }
}
EXPORT(product)

// Writes `source` transposed, in this thread. A longer row of `result` is filled up to a whole word
// with zero, as `multiply` needs it.
static void transpose_into(Matrix<Scalar> source, Matrix<Scalar> result) {
  constexpr long SQUARE_ROWS = LANES * SCALARS_PER_WORD;
  // So many rows at a time stay in the first-level cache, on both sides.
  constexpr long STRIP_ROWS = 4 * SQUARE_ROWS;
  for (long strip = 0; strip < source.rows; strip += STRIP_ROWS) {
    for (long column = 0; column < source.columns; column += LANES) {
      long columns = smaller(LANES, source.columns - column);
      for (long row = strip; row < smaller(source.rows, strip + STRIP_ROWS); row += SQUARE_ROWS) {
        Words square[LANES];
#pragma unroll
        for (long lane = 0; lane < LANES; lane++) {
          long first = row + lane * SCALARS_PER_WORD;
          square[lane] = load_column_words(place_or_zeros(source, first, column),
                                           place_or_zeros(source, first + 1, column), columns);
        }
        transpose_words(square);
        long bytes = (result.columns - row) * sizeof(Scalar);
#pragma unroll
        for (long lane = 0; lane < LANES; lane++) {
          if (lane < columns) store_bytes(result[column + lane] + row, square[lane], bytes);
        }
      }
    }
  }
}

void transpose(Thread thread, Matrix<Scalar> source, Matrix<Scalar> result) {
  constexpr long UNIT = LANES * SCALARS_PER_WORD;
  Range share = thread.share(divide_rounding_up(source.columns, UNIT));
  long first = share.begin * UNIT;
  long count = smaller(source.columns, share.end * UNIT) - first;
  transpose_into(source.slice_columns(first, count), result.slice_rows(first, count));
}
EXPORT(transpose)
