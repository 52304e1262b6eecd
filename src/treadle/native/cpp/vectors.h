// Vectors of numbers, as wide as the processor's registers, and the arithmetic on them.
//
// A library is compiled for one dtype, `Scalar`, in which tensors are stored. All arithmetic is in
// float32. This is the only file that depends on the instruction set.
#pragma once

#define INLINE inline __attribute__((always_inline))

#ifdef __AVX512F__
constexpr long LANES = 16;
#else
constexpr long LANES = 8;
#endif

constexpr float INFINITY = __builtin_inff();

using Floats = float __attribute__((ext_vector_type(LANES)));
using Integers = int __attribute__((ext_vector_type(LANES)));
using Words = unsigned __attribute__((ext_vector_type(LANES)));
using Halves = unsigned short __attribute__((ext_vector_type(LANES)));

// The upper 16 bits of a float32.
struct Bfloat16 {
  unsigned short bits;
};

#ifdef USES_BFLOAT16
using Scalar = Bfloat16;
#else
using Scalar = float;
#endif

// A word has 32 bits, so it holds one float32 or two bfloat16.
constexpr long SCALARS_PER_WORD = 4 / sizeof(Scalar);

template <class T>
INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

INLINE long divide_rounding_up(long a, long b) { return (a + b - 1) / b; }

// Returns 0, 1, 2 and so on.
INLINE Integers lane_numbers() {
  Integers numbers;
#pragma unroll
  for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

// Copies the few bytes at the end of a row. It stays a call, which keeps its callers small.
__attribute__((noinline)) inline void copy_remainder(void* target, const void* source, long bytes) {
  if (bytes > 0) __builtin_memcpy(target, source, bytes);
}

// Reads a vector, but no more than `bytes` of it. The rest is zero.
template <class Vector>
INLINE Vector load_bytes(const void* source, long bytes) {
  if (__builtin_expect(bytes >= long(sizeof(Vector)), true)) {
    Vector whole;
    __builtin_memcpy(&whole, source, sizeof(Vector));
    return whole;
  }
  Vector part = 0;
  copy_remainder(&part, source, bytes);
  return part;
}

// Writes a vector, but no more than `bytes` of it.
template <class Vector>
INLINE void store_bytes(void* target, Vector vector, long bytes) {
  if (__builtin_expect(bytes >= long(sizeof(Vector)), true)) {
    __builtin_memcpy(target, &vector, sizeof(Vector));
    return;
  }
  Vector part = vector;
  copy_remainder(target, &part, bytes);
}

INLINE Words widen(Halves halves) { return __builtin_convertvector(halves, Words); }

INLINE Floats from_bfloat16(Halves halves) {
  return __builtin_bit_cast(Floats, widen(halves) << 16);
}

// Rounds to nearest, with ties to even.
INLINE Halves to_bfloat16(Floats values) {
#ifdef __AVX512BF16__
  return __builtin_bit_cast(Halves, __builtin_ia32_cvtneps2bf16_512_mask(values, {}, 0xFFFF));
#else
  Words bits = __builtin_bit_cast(Words, values);
  Words rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  Words not_a_number = 0x7FC0;
  return __builtin_convertvector(values == values ? rounded : not_a_number, Halves);
#endif
}

// `load` and `store` touch no more than `count` numbers, which is how a row's end is handled.
INLINE Floats load(const float* source, long count = LANES) {
  return load_bytes<Floats>(source, 4 * count);
}

INLINE Floats load(const Bfloat16* source, long count = LANES) {
  return from_bfloat16(load_bytes<Halves>(source, 2 * count));
}

INLINE void store(float* target, Floats values, long count = LANES) {
  store_bytes(target, values, 4 * count);
}

INLINE void store(Bfloat16* target, Floats values, long count = LANES) {
  store_bytes(target, to_bfloat16(values), 2 * count);
}

// Returns the values as they would be after a `store` as `Scalar`.
INLINE Floats rounded(Floats values) {
  if constexpr (SCALARS_PER_WORD == 1) return values;
  return from_bfloat16(to_bfloat16(values));
}

// Keeps the first `count` lanes, and fills the others.
INLINE Floats first_lanes(Floats values, long count, float filler) {
  if (count >= LANES) return values;
  return lane_numbers() < int(count) ? values : Floats(filler);
}

// Adds to each lane of `sums` the products of the scalars in that lane's two words.
INLINE Floats add_products(Floats sums, Words a, Words b) {
#if !defined(USES_BFLOAT16)
  return sums + __builtin_bit_cast(Floats, a) * __builtin_bit_cast(Floats, b);
#elif defined(__AVX512BF16__)
  using Pairs = __bf16 __attribute__((vector_size(64)));
  return __builtin_ia32_dpbf16ps_512(
      sums, __builtin_bit_cast(Pairs, a), __builtin_bit_cast(Pairs, b));
#else
  sums += __builtin_bit_cast(Floats, a & 0xFFFF0000) * __builtin_bit_cast(Floats, b & 0xFFFF0000);
  return sums + __builtin_bit_cast(Floats, a << 16) * __builtin_bit_cast(Floats, b << 16);
#endif
}

// Makes the compiler keep a shuffle as it is. It would merge cheap ones into slower general ones.
INLINE Words as_written(Words words) {
  asm("" : "+v"(words));
  return words;
}

// Within each group of four lanes, takes SIZE lanes from `a` and from `b` in turn, out of the lower
// or the upper two. The processor has one quick instruction for that.
template <int SIZE>
INLINE Words interleave(Words a, Words b, int upper) {
  Words result;
#pragma unroll
  for (int lane = 0; lane < LANES; lane++) {
    int source = lane / 4 * 4 + 2 * upper + (SIZE == 1 ? lane % 4 / 2 : lane % 2);
    result[lane] = lane & SIZE ? b[source] : a[source];
  }
  return as_written(result);
}

// Takes the even or the odd groups of four lanes, first those of `a` and then those of `b`.
INLINE Words alternate_groups(Words a, Words b, int odd) {
  Words result;
#pragma unroll
  for (int lane = 0; lane < LANES; lane++) {
    int source = lane / 4 * 8 + 4 * odd + lane % 4;
    result[lane] = source < LANES ? a[source % LANES] : b[source % LANES];
  }
  return as_written(result);
}

// Treats LANES vectors as a square of words, and transposes it: first each block of four by four,
// and then the arrangement of the blocks.
INLINE void transpose_words(Words* square) {
#pragma unroll
  for (int row = 0; row < LANES; row += 4) {
    Words* rows = square + row;
    Words low_first = interleave<1>(rows[0], rows[1], 0);
    Words high_first = interleave<1>(rows[0], rows[1], 1);
    Words low_second = interleave<1>(rows[2], rows[3], 0);
    Words high_second = interleave<1>(rows[2], rows[3], 1);
    rows[0] = interleave<2>(low_first, low_second, 0);
    rows[1] = interleave<2>(low_first, low_second, 1);
    rows[2] = interleave<2>(high_first, high_second, 0);
    rows[3] = interleave<2>(high_first, high_second, 1);
  }
#pragma unroll
  for (int distance = 4; distance < LANES; distance *= 2) {
#pragma unroll
    for (int row = 0; row < LANES; row++) {
      if (row & distance) continue;
      Words even = alternate_groups(square[row], square[row + distance], 0);
      square[row + distance] = alternate_groups(square[row], square[row + distance], 1);
      square[row] = even;
    }
  }
}

// Combines all lanes into one number, in a fixed order.
template <class Combine>
INLINE float fold(Floats values, Combine combine) {
#pragma unroll
  for (int half = LANES / 2; half > 0; half /= 2) {
    Floats swapped;
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) swapped[lane] = values[lane ^ half];
    values = combine(values, swapped);
  }
  return values[0];
}

INLINE float sum_of(Floats values) {
  return fold(values, [](Floats a, Floats b) { return a + b; });
}

INLINE float largest_of(Floats values) { return __builtin_reduce_max(values); }

// Returns e to the power of x, to about one part in ten million. Below -87 it is zero, and above
// 88 it grows no more.
INLINE Floats exp(Floats x) {
  // With x = n ln 2 + r, the result is 2^n e^r, and r is small enough for a Taylor series.
  constexpr float WHOLE = 12582912;  // adding this leaves a rounded integer in the lowest bits
  Floats bounded = smaller(Floats(88), x);
  Floats shifted = bounded * 1.44269504f + WHOLE;
  Floats n = shifted - WHOLE;
  // ln 2 is split in two, so that the first product is exact.
  Floats r = bounded - n * 0.693359375f;
  r = r + n * 2.12194440e-4f;
  Floats series = 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  Floats power = __builtin_bit_cast(Floats, (__builtin_bit_cast(Words, shifted) + 127) << 23);
  return x < -87.0f ? Floats(0) : series * power;
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

INLINE Floats tanh(Floats x) {
  // Near zero the usual formula cancels, so the Taylor series takes over.
  Floats square = x * x;
  Floats series = 62.0f / 2835;
  series = series * square - 17.0f / 315;
  series = series * square + 2.0f / 15;
  series = series * square - 1.0f / 3;
  series = series * square * x + x;
  return square < 0.0625f ? series : 1.0f - 2.0f / (exp(2.0f * x) + 1.0f);
}

// The C library has this one.
extern "C" float logf(float);
