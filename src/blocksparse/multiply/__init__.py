"""The filtered product: exchange between ranks, a plan of tile products, and a kernel for each device."""
