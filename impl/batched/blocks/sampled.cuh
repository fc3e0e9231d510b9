// The operands of out = the stored blocks of left @ right.mT: the gradient of a product for those blocks.
#pragma once
#include "pattern.cuh"

// A part of one block of the result, and the rows of the operands that it takes.
struct Tile {
  i64 matrix, left_row, right_row;
  Scalar* out;
  int rows, columns;  // that lie within the block; none for a tile past the last
};

struct Sampled {
  Pattern pattern;
  Dense left, right;
  Scalar* out;  // contiguous
  i64 vectors;  // in a row of an operand

  // Blocks are cut into tiles of HEIGHT x BREADTH.
  __device__ Tile tile(i64 index) const {
    const i64 column = split_off(index, (pattern.width + BREADTH - 1) / BREADTH) * BREADTH;
    const i64 row = split_off(index, (pattern.height + HEIGHT - 1) / HEIGHT) * HEIGHT;
    const i64 block = index, position = split_off(index, pattern.nnz), matrix = index;
    if (matrix >= pattern.batch) return {};
    return {matrix,
            pattern.row(matrix, position) * pattern.height + row,
            pattern.column(matrix, position) * pattern.width + column,
            out + (block * pattern.height + row) * pattern.width + column,
            int(min(i64(HEIGHT), pattern.height - row)),
            int(min(i64(BREADTH), pattern.width - column))};
  }
};
