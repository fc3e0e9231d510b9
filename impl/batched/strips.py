"""Whether a product is large enough for `strips.cu`, and how that kernel then shares it out."""

from typing import NamedTuple

from impl.cuda import DeviceInfo

# These come from timing every layout on an H100.
_LEAST_WORK = 6_000_000  # in vectors; with less, the host's time for a second launch outweighs the gain
_LEAST_VECTORS = 8  # in a dense row; the narrowest strip would leave lanes idle on fewer
_READS_WORTH_STAGING = 12  # of each dense row, by one block
_READS_FROM_L1 = 32  # with as many entries in a row, a narrow strip is read mostly from L1
_RESIDENT_THREADS = 1024  # on a multiprocessor, by the kernel's registers
_RESERVED_BYTES = 1024  # of shared memory, for each block


class Sizes(NamedTuple):
    batch: int
    rows: int
    depth: int
    nnz: int
    vectors: int  # in a dense row
    vector_bytes: int


class Strips(NamedTuple):
    """`lanes` neighbouring threads take a row of a strip, with `vectors` vectors each."""

    staged: bool
    lanes: int
    vectors: int
    threads: int
    chunks: int  # blocks that share out the rows of one matrix, for each strip


def choose_strips(product: Sizes, gpu: DeviceInfo, is_sorted: bool = True) -> Strips | None:
    """None if one kernel is faster."""
    all_rows = product.batch * product.rows
    work = (product.nnz + 2 * all_rows) * product.vectors  # a write costs about two reads
    least_vectors = _LEAST_VECTORS if is_sorted else 2 * _LEAST_VECTORS  # listing unsorted entries costs more
    if work < _LEAST_WORK or product.vectors < least_vectors:
        return None
    return _staged(product, gpu) or _unstaged(product)


def _staged(product: Sizes, gpu: DeviceInfo) -> Strips | None:
    def blocks_that_fit(strip_vectors: int) -> int:
        strip_bytes = product.depth * strip_vectors * product.vector_bytes
        return (gpu.shared_bytes + _RESERVED_BYTES) // (strip_bytes + _RESERVED_BYTES)

    # A wide strip reads the entries less often. Any strip spans all the banks of shared memory, or nearly.
    lanes = 8 if product.vector_bytes == 16 else 16
    vectors = 1 if lanes == 8 and (product.vectors <= 8 or not blocks_that_fit(16)) else 2
    resident = blocks_that_fit(lanes * vectors)
    strips = product.batch * divide_up(product.vectors, lanes * vectors)
    chunks = max(1, gpu.multiprocessors // strips)
    if not resident or product.nnz < _READS_WORTH_STAGING * chunks * product.batch * product.depth:
        return None
    threads = _RESIDENT_THREADS // min(resident, 2)
    while threads > 128 and resident * threads >= 2 * _RESIDENT_THREADS and product.rows * lanes < 4 * threads:
        threads //= 2  # so that a block has several turns of rows, which its prefetching needs
    return Strips(True, lanes, vectors, threads, chunks)


def _unstaged(product: Sizes) -> Strips:
    row_entries = product.nnz / (product.batch * product.rows)
    is_narrow = product.vectors <= 16 or (row_entries >= _READS_FROM_L1 and product.vector_bytes == 16)
    vectors = 1 if product.vectors <= 8 else 2
    # Small blocks keep few matrices in the cache at a time. With hardly any entries, starting them costs more.
    block_rows = 16 if row_entries >= 2 and vectors == 2 else 40
    return Strips(False, 8 if is_narrow else 16, vectors, 128, divide_up(product.rows, block_rows))


def divide_up(count: int, size: int) -> int:
    return -(-count // size)
