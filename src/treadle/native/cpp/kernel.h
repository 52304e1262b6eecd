// How Python calls a kernel. `program.py` is the other side of this file.
//
// A kernel is a function whose first parameter is a `Thread`. All threads call it at once, and each
// does its share of the work. `EXPORT` makes it callable by name.
#pragma once
#include "vectors.h"

constexpr long MAX_ARGUMENTS = 14;

// A tensor of up to two dimensions, a number, or None, which is all zeros.
struct Argument {
  union {
    void* data;
    long integer;
    double real;
  };
  long rows;
  long columns;
  long row_stride;
  long element_bytes;
};

// A view of a tensor whose rows are contiguous. A vector is one row.
template <class T>
struct Matrix {
  T* data = nullptr;
  long rows = 0;
  long columns = 0;
  long row_stride = 0;
  // If there is an index, the view has the tensor's rows that it names.
  const long* index = nullptr;

  T* operator[](long row) const { return data + (index ? index[row] : row) * row_stride; }

  Matrix slice_rows(long first, long count) const {
    if (index) return {data, count, columns, row_stride, index + first};
    return {data + first * row_stride, count, columns, row_stride};
  }

  Matrix slice_columns(long first, long count) const {
    return {data + first, rows, count, row_stride, index};
  }

  Matrix select_rows(const long* chosen, long count) const {
    return {data, count, columns, row_stride, chosen};
  }
};

struct Range {
  long begin;
  long end;
};

struct Thread {
  long number;
  long count;  // of all threads

  // Returns this thread's equal part of the numbers below `size`.
  Range share(long size) const { return {size * number / count, size * (number + 1) / count}; }
};

template <class T>
void read(const Argument& argument, Matrix<T>& matrix) {
  matrix = {static_cast<T*>(argument.data), argument.rows, argument.columns, argument.row_stride};
}

template <class T>
void read(const Argument& argument, T*& vector) {
  vector = static_cast<T*>(argument.data);
}

inline void read(const Argument& argument, long& value) { value = argument.integer; }
inline void read(const Argument& argument, bool& value) { value = argument.integer; }
inline void read(const Argument& argument, float& value) { value = argument.real; }
inline void read(const Argument& argument, Argument& copy) { copy = argument; }

template <class Parameter>
Parameter read_next(const Argument*& next) {
  Parameter parameter;
  read(*next++, parameter);
  return parameter;
}

// Calls a kernel with its arguments read as the types of its parameters. Clang evaluates a call's
// arguments from left to right.
template <class... Parameters>
void invoke(void (*kernel)(Thread, Parameters...), Thread thread, const Argument* next) {
  static_assert(sizeof...(Parameters) <= MAX_ARGUMENTS);
  kernel(thread, read_next<Parameters>(next)...);
}

// Marks a kernel's large buffers. Each thread has its own, off its stack, which may be small.
#define SCRATCH alignas(64) static thread_local

#define VISIBLE extern "C" __attribute__((visibility("default")))

#define EXPORT(kernel)                                                   \
  VISIBLE void call_##kernel(Thread thread, const Argument* arguments) { \
    invoke(kernel, thread, arguments);                                   \
  }

struct Call {
  void (*kernel)(Thread, const Argument*);
  Argument arguments[MAX_ARGUMENTS];
};

// These come from the OpenMP library that PyTorch has loaded, so its threads do the work, and no
// second pool competes with them.
extern "C" {
void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags);
void GOMP_barrier();
int omp_get_thread_num();
int omp_get_num_threads();
}

// Runs calls in order. Each begins when all threads have finished the one before.
VISIBLE void run_calls(const Call* calls, long count, long threads) {
  if (threads == 1) {
    for (long next = 0; next < count; next++) calls[next].kernel({0, 1}, calls[next].arguments);
    return;
  }
  struct Work {
    const Call* calls;
    long count;
  } work = {calls, count};

  auto run_share = [](void* data) {
    auto [calls, count] = *static_cast<Work*>(data);
    Thread thread = {omp_get_thread_num(), omp_get_num_threads()};
    for (long next = 0; next < count; next++) {
      if (next > 0) GOMP_barrier();
      calls[next].kernel(thread, calls[next].arguments);
    }
  };
  GOMP_parallel(run_share, &work, threads, 0);
}
