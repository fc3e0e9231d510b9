// The form in which `product.cu` hands the operand of a large product to `strips.cu`, whatever its kind was.
#pragma once

#include "numbers.cuh"

// The entries of a row. A negative `begin` marks a long row, which the first kernel has multiplied itself.
struct alignas(8) Range {
  int begin, count;
};

struct alignas(2 * sizeof(Sum)) Entry {
  int column;  // always in range
  Sum value;
};
