"""One command for each published figure. docs/benchmarks.md lists them."""
