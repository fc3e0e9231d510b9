// The form in which `product.cu` hands the operand of a large product to `strips.cu`, whatever its kind was.
#pragma once

#include "numbers.cuh"

// The positions of a row's entries.
struct alignas(8) Range {
  int begin, end;
};

struct alignas(2 * sizeof(Sum)) Entry {
  int column;
  Sum value;
};
