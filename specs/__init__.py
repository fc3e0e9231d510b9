"""The specs that join opcheck to impl. opcheck reads this table by path, so this file imports nothing."""

BUILT_IN = {
    "linear": "specs.linear",
    "mlp": "specs.linear",
    "bmm": "specs.bmm",
    "to_sparse_csr": "specs.conversions",
    "to_sparse_csc": "specs.conversions",
    "to_sparse_bsr": "specs.conversions",
    "to_sparse_bsc": "specs.conversions",
}
