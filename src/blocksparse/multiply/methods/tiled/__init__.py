"""The product by tiles, which runs on the GPU's tensor cores and the CPU's vector units."""
