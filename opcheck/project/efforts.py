"""The named efforts: how many calls each draws for an op."""

EFFORTS = {"quick": 100, "ci": 300, "nightly": 3000}
