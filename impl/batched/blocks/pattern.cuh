// The indices of a batch of BSR matrices. A bad one leads nowhere out of bounds, and check.cu reports it.
#pragma once
#include "../numbers.cuh"

// The positions of a block row's stored blocks.
struct Span {
  i64 begin, end;
};

// Every field has 8 bytes, in the order in which cuda.py packs them.
struct Pattern {
  Strided2<Index> crow, col;
  i64 batch, block_rows, block_columns, nnz;
  i64 height, width;  // of a block

  __device__ Span span(i64 matrix, i64 row) const {
    const i64 begin = crow(matrix, row), end = crow(matrix, row + 1);
    return 0 <= begin && begin <= end && end <= nnz ? Span{begin, end} : Span{0, 0};
  }

  __device__ i64 column(i64 matrix, i64 position) const {
    const i64 column = col(matrix, position);
    return in_range(column, block_columns) ? column : 0;
  }

  __device__ i64 row(i64 matrix, i64 position) const {
    i64 first = 0, last = block_rows - 1;
    while (first < last) {
      const i64 middle = (first + last) / 2;
      if (crow(matrix, middle + 1) > position) last = middle;
      else first = middle + 1;
    }
    return first;
  }
};

// Takes the fastest-moving coordinate off a flat index.
__device__ inline i64 split_off(i64& index, i64 size) {
  const i64 coordinate = index % size;
  index /= size;
  return coordinate;
}
