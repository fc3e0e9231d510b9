// The operands of out = sparse @ dense, for the kernels that read them with plain loads.
#pragma once
#include "pattern.cuh"

struct Product {
  Pattern pattern;
  const Scalar* values;
  i64 value_strides[4];
  Dense dense;
  Scalar* out;  // contiguous
  i64 columns;

  __device__ const Scalar* block(i64 matrix, i64 position) const {
    return values + matrix * value_strides[0] + position * value_strides[1];
  }
  __device__ Scalar* out_row(i64 matrix, i64 block_row, i64 row) const {
    return out + ((matrix * pattern.block_rows + block_row) * pattern.height + row) * columns;
  }
};
